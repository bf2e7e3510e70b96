"""Keeping a request with the workers that have its adapter loaded, under any policy."""

from libc.math cimport INFINITY

from radixlib._core.arguments cimport brief
from radixlib.routing._fleet.worker cimport check_name


cdef Py_ssize_t MAX_ADAPTERS = 65536
cdef Py_ssize_t MAX_ASSUMED = 64
# An open route slows its worker as much as this many tokens of prefill.
cdef double TOKENS_PER_ROUTE = 32


cdef frozenset check_adapters(object names):
    if isinstance(names, (str, bytes)) or not hasattr(names, "__iter__"):
        raise TypeError(f"names must be a collection of adapters' names, not {brief(names)}")
    cdef list checked = []
    for name in names:
        if len(checked) == MAX_ADAPTERS:
            raise ValueError(f"names has more than the limit of {MAX_ADAPTERS:,} adapters")
        checked.append(check_name(name, "an adapter's name"))
    return frozenset(checked)


cdef list candidates_for_adapter(Pool pool, Request request):
    cdef list chosen = [], others = []
    cdef double limit = INFINITY
    for worker in pool.candidates():
        if (<Worker>worker).has_adapter(request.adapter):
            chosen.append(worker)
            limit = min(limit, delay(pool, request, <Worker>worker) - pool.settings.adapter_load_time)
        else:
            others.append(worker)
    if not chosen:
        return None
    if limit > 0:
        for worker in others:
            if delay(pool, request, <Worker>worker) < limit:
                chosen.append(worker)
    return chosen


cdef bint assume_adapter(Worker worker, str adapter) except -1:
    if worker.has_adapter(adapter):
        return False
    worker.assumed_adapters[adapter] = None
    if len(worker.assumed_adapters) > MAX_ASSUMED:
        del worker.assumed_adapters[next(iter(worker.assumed_adapters))]
    return True


cdef inline double delay(Pool pool, Request request, Worker worker) noexcept:
    cdef double tokens = request.num_tokens - pool.matched(request, worker) + TOKENS_PER_ROUTE * worker.open_routes
    return pool.forecast.wait(worker, pool.guard.now) + pool.forecast.seconds_for(worker, tokens)
