"""A fork copies one thread, so a child must never wait for another."""

import os
import signal
import threading
import time

import pytest

from radixlib import CacheManager, EvictionPolicy, RadixError, Router, RoutingPolicy

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

WORKED, REFUSED, FAILED = 0, 1, 2


def cache_call(callback):
    class Calling(EvictionPolicy):
        def priority(self, node):
            callback()
            return 0

    manager = CacheManager(64, eviction=Calling())
    with manager.acquire(range(64)) as lease:
        lease.commit(64)
    return lambda: manager.evict(1)


def router_call(callback):
    class Calling(RoutingPolicy):
        def select(self, workers, request):
            callback()
            return workers[0]

    router = Router(Calling())
    for url in "ab":
        router.add_worker(url)
    return lambda: router.route("hello").release()


def outcome_in_child(call):
    if (child := os.fork()) == 0:
        outcome = FAILED
        try:
            signal.alarm(60)
            call()
            outcome = WORKED
        except RadixError as error:
            outcome = REFUSED if "forked while another thread" in str(error) else FAILED
        finally:
            os._exit(outcome)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("make_call", [cache_call, router_call])
def test_a_child_is_refused_only_what_another_thread_was_in_the_middle_of(make_call):
    inside, go_on = threading.Event(), threading.Event()

    def pause():
        inside.set()
        go_on.wait()

    busy, idle = make_call(pause), make_call(lambda: None)
    thread = threading.Thread(target=busy)
    thread.start()
    try:
        assert inside.wait(60)
        assert (outcome_in_child(busy), outcome_in_child(idle)) == (REFUSED, WORKED)
    finally:
        go_on.set()
        thread.join()
    # `join` returns before the thread has exited, and a fork meanwhile can copy AddressSanitizer's allocator locked.
    while os.path.exists(f"/proc/self/task/{thread.native_id}"):
        time.sleep(0.001)
    assert outcome_in_child(busy) == WORKED
