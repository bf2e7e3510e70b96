import gc
import heapq
import itertools
import math
import random
import sys

import numpy as np
import pytest

from radixlib import CapacityError, FairShare, NoWorkerError, RouteQueue, RoutingPolicy
from radixlib.routing._queue.conversations import Conversations
from tests.support.routing.fleets import POLICIES, Clock, fleet, split_fleet, tokens, warm


def queued(policy=None, urls="a", capacity=None, **options):
    clock = Clock()
    router = fleet(policy, urls, capacity, clock)
    return RouteQueue(router, **options), router, clock


def send(queue, prompt, **request):
    ticket = queue.put(prompt, **request)
    assert queue.poll() == [ticket]
    return ticket.route


def drain(queue, route):
    """The tags in the order in which one worker gets them, as it answers each in turn."""
    tags = []
    while len(queue):
        route.release()
        (ticket,) = queue.poll()
        route = ticket.route
        tags.append(ticket.tag)
    return tags


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("prompt", ["hello", "", [1, 2, 3], [], np.arange(5000)], ids=range(5))
def test_an_idle_fleet_takes_a_request_at_once(policy, prompt):
    queue, router, _ = queued(policy, "abc")
    with send(queue, prompt):
        assert (len(queue), queue.poll_after, router.stats().load) == (0, None, 1)


def test_the_least_work_goes_first_and_a_cached_prefix_is_no_work():
    queue, router, _ = queued()
    warm(router, "a", tokens(9, 50_000))
    running = send(queue, tokens(0, 20_000))
    for tag, prompt in [("long", tokens(1, 9000)), ("short", tokens(2, 3000)), ("cached", tokens(9, 51_000))]:
        queue.put(prompt, tag=tag)
    assert queue.poll() == []
    assert router.stats().load == 1
    assert drain(queue, running) == ["cached", "short", "long"]


@pytest.mark.parametrize(("waited", "first"), [(1, "short"), (30, "long")])
def test_waiting_makes_up_for_length(waited, first):
    queue, _, clock = queued()
    running = send(queue, tokens(0, 20_000))
    queue.put(tokens(1, 9000), tag="long")
    clock.now += waited
    queue.put(tokens(2, 3000), tag="short")
    assert drain(queue, running)[0] == first


def test_a_worker_that_reports_no_first_token_gets_more_when_its_prefill_should_be_over():
    queue, _, clock = queued()
    with send(queue, tokens(0, 20_000)):
        ticket = queue.put(tokens(1, 3000))
        while not queue.poll():
            clock.now += queue.poll_after
        assert ticket.waited == pytest.approx(1.95)


def test_a_request_waits_for_the_worker_that_has_its_history():
    queue, router, _ = queued(urls="ab")
    warm(router, "a", tokens(0, 50_000))
    running = send(queue, tokens(0, 55_000))
    ticket = queue.put([*tokens(0, 50_000), 7])
    assert queue.poll() == []
    running.first_token()
    assert queue.poll() == [ticket]
    assert ticket.route.worker.url == "a"


def test_a_crowd_that_waits_for_one_worker_spills_to_an_idle_one():
    queue, router, _ = queued(urls="ab")
    warm(router, "a", tokens(0, 4000))
    with send(queue, tokens(0, 5000)):
        for number in range(1, 30):
            queue.put(tokens(0, 4000) + tokens(number, 1000))
        assert [ticket.route.worker.url for ticket in queue.poll()] == ["b"]


def test_a_full_queue_refuses_and_keeps_what_it_has():
    queue, _, _ = queued(max_length=2)
    running = send(queue, tokens(0, 20_000))
    for number in 1, 2:
        queue.put(tokens(number, 3000), tag=number)
    with pytest.raises(CapacityError, match="max_length of 2"):
        queue.put("one more")
    assert drain(queue, running) == [1, 2]


def test_no_request_waits_longer_than_max_wait():
    queue, _, clock = queued(max_wait=0.6)
    with send(queue, tokens(0, 90_000)):
        ticket = queue.put(tokens(1, 3000))
        while not queue.poll():
            clock.now += queue.poll_after
        assert ticket.route.state == "open"
        assert ticket.waited == pytest.approx(0.6)


def test_a_request_outlasts_its_worker():
    queue, router, clock = queued(max_wait=10)
    with send(queue, tokens(0, 20_000)):
        first, second = queue.put(tokens(1, 3000)), queue.put(tokens(2, 4000))
        router.remove_worker("a")
        assert queue.poll() == []
        router.add_worker("b")
        assert queue.poll() == [first]
        assert first.route.worker.url == "b"
        router.remove_worker("b")
        clock.now += 10
        assert queue.poll() == [second]
        assert (second.route, type(second.error)) == (None, NoWorkerError)


def test_a_request_waits_for_a_worker_that_is_at_its_max_load():
    queue, router, _ = queued()
    router.set_max_load("a", 1)
    with send(queue, "first"):
        ticket = queue.put("second")
        assert queue.poll() == []
    assert queue.poll() == [ticket]


@pytest.mark.parametrize("way", ["model", "exclude"])
def test_requests_that_wait_for_one_pool_do_not_hold_up_another(way):
    queue, router, _ = queued(urls="")
    asked = {url: {"model": url} if way == "model" else {"exclude": [other]} for url, other in ["ab", "ba"]}
    for url in "ab":
        router.add_worker(url, model=asked[url].get("model"), max_load=1)
    running = [send(queue, "first", **asked[url]) for url in "ab"]
    for number in range(200):
        queue.put(f"question {number}", **asked["a"])
    ticket = queue.put("a longer question, which ranks after all of those", **asked["b"])
    assert queue.poll() == []
    running[1].release()
    assert queue.poll() == [ticket]


def test_unstreamed_requests_go_at_the_workers_own_pace():
    queue, _, clock = queued(capacity=100_000)
    routes = []
    for number in range(300):  # four times the assumed speed
        clock.now += 0.1
        routes.append(send(queue, tokens(number, 4000), streamed=False))
    assert len(routes) == 300


def test_a_poll_looks_at_requests_only_for_what_has_changed(monkeypatch):
    queue, router, clock = queued(urls=[f"w{number}" for number in range(50)])
    for number in range(150):
        queue.put(tokens(number, 20_000))
    running, looks, look = queue.poll(), [], RouteQueue._try
    monkeypatch.setattr(RouteQueue, "_try", lambda *arguments: looks.append(1) or look(*arguments))
    router.report_load("w1", kv_usage=0.5)
    clock.now += 0.5
    assert (len(running), queue.poll(), looks) == (50, [], [])
    running[7].route.first_token()
    assert ([ticket.route.worker for ticket in queue.poll()], looks) == ([running[7].route.worker], [1])


def test_a_request_that_waits_for_one_worker_leaves_it_when_it_fails():
    queue, router, clock = queued(urls="ab")
    warm(router, "a", tokens(0, 50_000))
    with send(queue, tokens(0, 55_000)):
        ticket = queue.put([*tokens(0, 50_000), 7])
        assert queue.poll() == []
        router.set_healthy("a", False)
        clock.now += queue.poll_after
        assert queue.poll() == [ticket]
        assert ticket.route.worker.url == "b"


def test_the_default_wait_ends_before_the_clients_own_and_a_request_may_have_another():
    queue, router, clock = queued()
    router.set_max_load("a", 1)
    with send(queue, "first"):
        usual, patient = queue.put("usual"), queue.put("patient", max_wait=RouteQueue.KEPT_ALIVE_MAX_WAIT)
        clock.now += 540
        assert (queue.poll(), usual.error.overloaded) == ([usual], True)
    assert queue.poll() == [patient]


def test_tenants_take_turns_by_their_work():
    queue, _, _ = queued()
    running = send(queue, tokens(0, 20_000), tenant="other")
    for number in range(1, 10):
        queue.put(tokens(number, 2000), tenant="short", tag="s")
    for number in range(10, 13):
        queue.put(tokens(number, 5900), tenant="long", tag="L")
    assert "".join(drain(queue, running)) == "sLssLsssLsss"


def test_a_tenant_gets_its_share_of_a_queue_that_another_has_filled():
    queue, _, _ = queued(max_length=4)
    for tenant, room in ("flood", 4), ("other", 2):
        for _ in range(room):
            queue.put("question", tenant=tenant)
        with pytest.raises(CapacityError):
            queue.put("question", tenant=tenant)


def test_a_request_waits_for_one_of_the_places_that_it_is_sent_with():
    places = FairShare(2)
    queue, _, clock = queued(places=places, max_wait=10)
    flood = [queue.put("hi", tenant="flood") for _ in range(4)]
    assert (queue.poll(), queue.poll()) == (flood[:2], [])
    send(queue, "hi", tenant="other")
    places.add("other", -1)
    assert queue.poll() == []
    places.add("flood", -1)
    assert queue.poll() == [flood[2]]
    clock.now += 10
    assert (queue.poll(), type(flood[3].error), places.used) == ([flood[3]], CapacityError, 2)


def test_split_pools_wait_for_prefill_alone():
    queue = RouteQueue(split_fleet(prefill="p", decode="d"))
    with send(queue, tokens(0, 20_000)) as running:
        ticket = queue.put(tokens(1, 3000))
        assert queue.poll() == []
        running.first_token()
        assert queue.poll() == [ticket]
        assert ticket.route.decode_worker.url == "d"


def test_the_arguments_reach_the_router_as_they_were_given():
    queue, router, _ = queued(urls="ab")
    warm(router, "b", tokens(1, 640), namespace="tenant")
    prompt = tokens(1, 640)
    ticket = queue.put(prompt, namespace="tenant", exclude=iter(["a"]))
    prompt.clear()
    assert queue.poll() == [ticket]
    assert (ticket.route.worker.url, ticket.route.matched_tokens) == ("b", 640)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"prompt": 5}, TypeError),
        ({"prompt": [-1]}, ValueError),
        ({"prompt": "x", "routing_key": 5}, TypeError),
        ({"prompt": "x", "namespace": [1]}, TypeError),
        ({"prompt": "x", "exclude": "a"}, TypeError),
        ({"prompt": "x", "exclude": ["a"]}, NoWorkerError),
        ({"prompt": "x", "tenant": 5}, TypeError),
        ({"prompt": "x", "max_wait": -1}, ValueError),
        ({"prompt": "x", "max_local_prefill": -1}, ValueError),
    ],
)
def test_a_request_that_cannot_be_routed_is_refused_at_once(arguments, error):
    queue, _, _ = queued()
    with pytest.raises(error):
        queue.put(**arguments)
    assert len(queue) == 0


@pytest.mark.parametrize("options", [{"max_length": 0}, {"max_wait": -1}, {"max_wait": float("nan")}])
def test_a_wrong_bound_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        queued(**options)


def test_a_policys_error_reaches_its_own_ticket_alone():
    class Picky(RoutingPolicy):
        def select(self, workers, request):
            return workers[request.prompt == "bad"]

    queue, _, _ = queued(Picky())
    bad, good = queue.put("bad"), queue.put("good")
    assert queue.poll() == [bad, good]
    assert (type(bad.error), good.route.state) == (IndexError, "open")


@pytest.mark.parametrize("policy", ["least_delay", "cache_aware", "manual", "power_of_two"])
@pytest.mark.parametrize("seed", range(3))
def test_each_request_leaves_once_whatever_happens_around_it(policy, seed):
    queue, router, clock = queued(policy, capacity=30_000, max_wait=20)
    rng, waiting, routes, lengths = random.Random(seed), [], [], [0] * 30
    for _ in range(2500):
        action, url, chat = rng.random(), rng.choice("abc"), rng.randrange(30)
        if action < 0.4:
            lengths[chat] = lengths[chat] % 20_000 + 1500
            if router.workers:
                waiting.append(queue.put(np.arange(lengths[chat]) + 10**5 * chat, routing_key=str(chat)))
        elif action < 0.45 and waiting:
            waiting.pop(rng.randrange(len(waiting))).cancel()
        elif action < 0.9 and routes:
            route = routes.pop(rng.randrange(len(routes)))
            rng.choice([route.release, route.cancel])()
        elif action > 0.98:
            known = url in [worker.url for worker in router.workers]
            router.remove_worker(url) if known else router.add_worker(url, capacity=30_000)
        clock.now += min(0.3, queue.poll_after or 0.3) if queue.poll_after != 0 else 0
        for ticket in queue.poll():
            waiting.remove(ticket)
            assert (ticket.route is None) != (ticket.error is None)
            assert ticket.waited <= 20 + 1e-6
            routes += [ticket.route] if ticket.route else []
        assert len(queue) == len(waiting)
    assert router.stats().load == len(routes)
    router.check()


def test_a_ticket_that_is_cancelled_or_dropped_after_its_poll_gives_its_load_back():
    queue, router, _ = queued(urls="ab")
    cancelled, dropped = queue.put("one"), queue.put("two")
    assert len(queue.poll()) == router.stats().load == 2
    cancelled.cancel()
    cancelled.cancel()
    del dropped
    gc.collect(0)
    assert (cancelled.route.state, router.stats().load) == ("cancelled", 0)


def run_agents(count, *, has_queue, has_keys):
    """Agents start 2 s apart, behind one system prompt. The one worker holds just what the router thinks it holds.

    Returns the mean seconds that an agent takes, and the longest that any request was held.
    """
    queue, router, clock = queued(capacity=60_000)
    rng, due, free_at, lengths, waits = random.Random(0), [], clock.now, [], [0]
    order, system_prompt = itertools.count(), np.arange(3000)

    def after(seconds, action, *arguments):
        heapq.heappush(due, (clock.now + seconds, next(order), action, arguments))

    def ask(agent, turn, started):
        prompt = np.concatenate([system_prompt, np.arange(100 + 400 * turn) + 10**5 * (agent + 1)])
        request = {"prompt": prompt, "routing_key": str(agent) if has_keys else None}
        if has_queue:
            queue.put(**request, tag=(agent, turn, started))
        else:
            prefill(router.route(**request), agent, turn, started)

    def prefill(route, *tag):
        nonlocal free_at
        free_at = max(free_at, clock.now) + (route.num_tokens - route.matched_tokens) / 10_000
        after(free_at - clock.now, answer, route, *tag)

    def answer(route, agent, turn, started):
        route.first_token()
        route.release()
        if turn < 20:
            after(rng.uniform(1, 2), ask, agent, turn + 1, started)
        else:
            lengths.append(clock.now - started)

    for agent in range(count):
        after(2 * agent, ask, agent, 0, clock.now + 2 * agent)
    while due or len(queue):
        poll_at = clock.now + max(queue.poll_after, 0.05) if len(queue) else math.inf
        if due and due[0][0] <= poll_at:
            clock.now, _, action, arguments = heapq.heappop(due)
            action(*arguments)
        else:
            clock.now = poll_at
        for ticket in queue.poll():
            waits.append(ticket.waited)
            prefill(ticket.route, *ticket.tag)
    assert (len(lengths), router.stats().load) == (count, 0)
    return sum(lengths) / count, max(waits)


@pytest.mark.parametrize("has_keys", [True, False])
def test_agents_that_outgrow_the_cache_finish_sooner_because_new_ones_wait(has_keys):
    without, _ = run_agents(80, has_queue=False, has_keys=has_keys)
    with_queue, longest_wait = run_agents(80, has_queue=True, has_keys=has_keys)
    assert with_queue <= 0.7 * without
    assert longest_wait > 10


def test_agents_that_fit_the_cache_are_not_held():
    without, _ = run_agents(6, has_queue=False, has_keys=True)
    with_queue, longest_wait = run_agents(6, has_queue=True, has_keys=True)
    assert with_queue <= 1.05 * without
    assert longest_wait < 1


@pytest.mark.parametrize("form", [lambda text: text, lambda text: np.array([*map(ord, text)])], ids=["text", "tokens"])
def test_conversations_behind_one_long_system_prompt_are_told_apart(form):
    conversations, times = Conversations(), itertools.count()

    def add(text):
        now = next(times)
        return now, conversations.note(form(text), None, now)

    system_prompt = "Be helpful. " * 1000
    openings = [system_prompt + f"Question {number}. " * (20 - number) for number in range(9)]
    openings.append(system_prompt + "A longer question than any before it. " * 20)
    first_turns = [add(opening + "<assistant>") for opening in openings]
    assert [before for _, before in first_turns] == [None] * 10
    for opening, (arrived, _) in zip(openings, first_turns, strict=True):
        assert add(opening + "An answer, and a question that follows from it.")[1].arrived == arrived


@pytest.mark.parametrize("has_keys", [True, False])
def test_its_memory_levels_off(has_keys, monkeypatch):
    monkeypatch.setattr("radixlib.routing._queue.conversations.MAX_REMEMBERED", 100)
    monkeypatch.setattr("radixlib.routing._queue.lines.MAX_TENANTS", 100)
    queue, _, clock = queued("round_robin")
    blocks = []
    for number in range(3000):
        clock.now += 1
        key = str(number) if has_keys else None
        send(queue, f"Conversation {number}. " * 20, routing_key=key, tenant=key).release()
        if number in (999, 2999):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 500
