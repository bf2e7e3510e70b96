"""Small fleets, and ways to put them into a known state."""

from radixlib import Router

POLICIES = [
    "adaptive_load",
    "bucket",
    "cache_aware",
    "consistent_hashing",
    "kv_cost",
    "least_delay",
    "least_load",
    "load_balanced_cache_aware",
    "manual",
    "power_of_two",
    "prefix_hash",
    "random",
    "round_robin",
]
CACHE_AWARE = ["cache_aware", "kv_cost", "least_delay", "load_balanced_cache_aware"]


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def fleet(policy=None, urls="abc", capacity=None, clock=None, seed=0, **options):
    """A router whose time stands still unless `clock` is moved."""
    router = Router(policy, seed=seed, clock=clock or Clock(), **options)
    for url in urls:
        router.add_worker(url, capacity=capacity)
    return router


def split_fleet(policy=None, prefill="pq", decode="de", **options):
    router = fleet(policy, urls="", **options)
    for role, urls in (("prefill", prefill), ("decode", decode)):
        for url in urls:
            router.add_worker(url, role=role)
    return router


def tokens(name, length):
    """A prompt that shares nothing with those of other names, and a prefix with those of the same."""
    return list(range(name * 100_000, name * 100_000 + length))


def send(router, url, prompt=(), **request):
    """An open route on the given worker."""
    others = [worker.url for worker in router.workers if worker.url != url]
    return router.route(prompt, exclude=others, **request)


def warm(router, url, prompt, **request):
    send(router, url, prompt, **request).release()


def burden(router, **loads):
    """Open routes with empty prompts. Keep the result, since a dropped route releases itself."""
    return [send(router, url) for url, load in loads.items() for _ in range(load)]


def pick(router, prompt=(), **request):
    with router.route(prompt, **request) as route:
        return route.worker.url


def matches(router, prompt, **request):
    return {row.worker.url: row.matched for row in router.explain(prompt, **request) if row.matched}


def in_blocks(matched):
    """What is left of exact matches in the whole blocks that replicas tell each other of."""
    return {url: length // 64 * 64 for url, length in matched.items() if length >= 64}


def scores(router, prompt=(), **request):
    return {row.worker.url: row.score for row in router.explain(prompt, **request)}


def loads(router):
    return {worker.url: worker.load for worker in router.workers}


def hang_up(route):
    route.__exit__(ConnectionResetError, None, None)
