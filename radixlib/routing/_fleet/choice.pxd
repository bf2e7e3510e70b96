from radixlib.routing._fleet.pool cimport Pool, Request
from radixlib.routing._fleet.worker cimport Worker


# Chooses a prompt's worker in the policy's place. The pool has located the request, as it has for the next two.
cdef class Gate:
    # None keeps the request back.
    cdef Worker admit(self, Pool pool, Request request)
    # It is kept back anyway, since its workers are at their `max_load`.
    cdef void note_full(self, Pool pool, Request request) noexcept


cdef Worker choose(Pool pool, Request request)
cdef Worker choose_prompt_worker(Pool pool, Request request)
# The decode worker that should compute the prompt itself, if any.
cdef Worker choose_lone_decoder(Pool pool, Request request, double most_tokens)


cdef inline bint is_pinned_in(Pool pool, Request request) noexcept:
    return request.pinned is not None and request.pinned.pool is pool
