"""The bytes that replicas trade. They may be refused with `UpdateError`, and must then change nothing."""

import contextlib

from radixlib import UpdateError
from radixlib.routing._replicas.wire import with_checksum
from tests.fuzz.targets import target
from tests.support.routing.fleets import Clock, fleet, split_fleet, tokens
from tests.support.routing.stored import POLICIES, SAMPLES


@target(path.read_bytes() for path in sorted(SAMPLES.glob("format-*")))
def updates(data):
    """The checksum is put right, or no edit would get past it."""
    clock = Clock()
    routers = [fleet(policy, capacity=500, clock=clock) for policy in POLICIES.values()]
    for router in *routers, split_fleet("kv_cost", "ab", "c", clock=clock):
        own = router.route(tokens(1, 100), worker="a")
        before = router.stats()
        try:
            router.apply_updates(with_checksum(data))
            router.apply_updates(with_checksum(data))
        except UpdateError:
            assert router.stats() == before
        with contextlib.suppress(UpdateError):
            router.apply_updates(data)
        own.cancel()
        router.route(tokens(1, 300), routing_key="user-a").release()
        router.apply_updates(router.snapshot())
        router.check()
        clock.now += 10
        assert (router.stats().load, router.stats().pending_tokens) == (0, 0)
