import json
import random
import socket
import tempfile
import threading
from pathlib import Path

import pytest

from radixlib import EventIndex, RadixCache, RadixError, Router
from radixlib.events import BlockStored
from radixlib.integrations.kv_events import encode_batch
from radixlib.integrations.subscriber import EventSubscriber
from radixlib.integrations.subscriber._feed import Address
from radixlib.integrations.subscriber._sequence import Sequence
from tests.support.event_traffic import Traffic
from tests.support.manual import samples_titled

PROMPT = list(range(5000))


def block(depth):
    return [BlockStored([depth], depth - 1 if depth else None, [depth], 1)]


def root(token):
    return [BlockStored([10_000 + token], None, [token], 1)]


@pytest.fixture
def index():
    return EventIndex()


@pytest.fixture
def follow(index):
    """Subscribes worker "a" to a publisher, and gives a function that reads its counts."""
    made = []

    def start(engine, *, replay=True, **options):
        made.append(EventSubscriber(index, **options))
        made[-1].subscribe("a", engine.endpoint, replay_endpoint=engine.replay_endpoint if replay else None)
        engine.await_subscriber()
        return lambda *names: tuple(made[-1].stats()["a"][name] for name in names)

    yield start
    for subscriber in made:
        subscriber.close()


@pytest.mark.parametrize("topic_in_replay", [True, False])
def test_a_gap_is_filled_in_both_framings(publisher, follow, index, topic_in_replay):
    engine = publisher(topic_in_replay=topic_in_replay)
    counts = follow(engine)
    engine.publish(block(0), lose=True)
    engine.serve_until(lambda: index.match(PROMPT))  # the replay at the start is over
    for depth in range(1, 6):
        engine.publish(block(depth), lose=depth in (2, 3))
    engine.serve_until(lambda: index.match(PROMPT) == {"a": 6})
    assert counts("batches", "gaps", "losses", "restarts") == (6, 1, 0, 0)
    assert index.stats()["repeats"] == 0


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("samples/*/frames.json")), ids=lambda p: p.parent.name
)
def test_the_engines_own_replay_frames_are_read(publisher, follow, path):
    replies = [[bytes.fromhex(frame) for frame in reply] for reply in json.loads(path.read_text())["replay_replies"]]
    engine = publisher()
    counts = follow(engine)
    assert engine.replay.poll(10_000)
    client, *request = engine.replay.recv_multipart()
    assert request == [b"", bytes(8)]
    for reply in replies:
        engine.replay.send_multipart([client, *reply])
    engine.serve_until(lambda: counts("next_sequence") == (int.from_bytes(replies[-2][-2]) + 1,))
    assert counts("replayed", "errors") == (2, 0)


def test_a_late_subscriber_catches_up_on_more_than_the_engines_socket_sends_at_once(publisher, follow, index):
    engine = publisher()
    engine.replay.sndhwm = 100
    for depth in range(3000):
        engine.publish(block(depth))
    counts = follow(engine, replay_timeout=0.2)
    engine.serve_until(lambda: index.match(PROMPT) == {"a": 3000})
    assert counts("gaps", "losses") == (0, 0)


def test_gaps_are_tracked_for_each_rank(context, publisher, index):
    ranks = [publisher("inproc://kv"), publisher("inproc://kv_dp1")]
    with EventSubscriber(index, context=context) as subscriber:
        subscriber.subscribe("a", "inproc://kv", topic="kv", ranks=2)
        for engine, numbers in zip(ranks, [(1, 2, 4), (1, 2, 3)], strict=True):
            engine.await_subscriber()
            for number in range(max(numbers) + 1):
                engine.publish(root(number), lose=number not in numbers)
        engine.serve_until(lambda: [one["batches"] for one in subscriber.stats().values()] == [3, 3])
        assert {worker: one["gaps"] for worker, one in subscriber.stats().items()} == {"a@0": 1, "a@1": 0}
        assert (index.match([1]), index.match([4])) == ({"a@1": 1}, {"a@0": 1})
        subscriber.unsubscribe("a")
        assert subscriber.stats() == {}
    assert Address("tcp://a:5557", "tcp://a:6000", "", False).at_rank(2) == Address(
        "tcp://a:5559", "tcp://a:6002", "", False
    )


@pytest.mark.parametrize("cause", ["no replay", "overrun", "no answer"])
def test_a_gap_that_cannot_be_filled_clears_the_worker_and_says_so(publisher, follow, index, caplog, cause):
    engine = publisher(keep=1 if cause == "overrun" else 100)
    engine.answers = cause != "no answer"
    counts = follow(engine, replay=cause != "no replay", replay_timeout=0.05 if cause == "no answer" else 5)
    for token in range(3):
        engine.publish(root(token), lose=token == 1)
        engine.serve_until(lambda: counts("batches") != (0,))
    engine.serve_until(lambda: index.match([2]) == {"a": 1})
    assert (index.match([0]), counts("losses", "restarts")) == ({}, (1, 0))
    assert "a: forgetting what it holds, since batches 1 to 1 are lost" in caplog.text


@pytest.mark.parametrize("replay", [True, False])
def test_a_restart_is_noticed_by_its_numbers(publisher, follow, index, caplog, replay):
    engine = publisher()
    counts = follow(engine, replay=replay)
    engine.publish(block(0))
    engine.serve_until(lambda: index.match([0]))
    engine.restart()
    engine.publish(root(7))
    engine.serve_until(lambda: index.match([7]))
    assert (index.match([0]), counts("restarts", "losses")) == ({}, (1, 0))
    assert "restarted" in caplog.text


@pytest.mark.parametrize("unseen", [0, 2, 5])
def test_a_restart_is_noticed_though_nothing_of_the_new_run_arrives(publisher, follow, index, unseen):
    engine = publisher()
    counts = follow(engine, idle_check=0.02)
    engine.publish(root(7))
    engine.publish(root(8))
    engine.serve_until(lambda: index.match([8]))
    engine.restart()
    for depth in range(unseen):
        engine.publish(block(depth), lose=True)
    engine.serve_until(lambda: counts("restarts", "next_sequence") == (1, unseen))
    assert (index.match([7]), index.match(PROMPT).get("a", 0)) == ({}, unseen)


def test_a_restart_is_noticed_in_a_replay_that_was_asked_for_before_it(index):
    sequence = Sequence("a", index.apply, can_replay=True)
    sequence.ask()
    sequence.on_live(0, encode_batch(root(7)))
    sequence.on_replayed(0, encode_batch(root(8)))
    assert (index.match([7]), sequence.counts["restarts"], sequence.replay.start) == ({}, 1, 0)


def test_a_lost_last_batch_is_found_in_the_silence(publisher, follow, index):
    engine = publisher()
    counts = follow(engine, idle_check=0.02)
    for depth in range(3):
        engine.publish(block(depth), lose=depth > 0)
        engine.serve_until(lambda: index.match(PROMPT) == {"a": engine.next})
    assert counts("batches", "losses", "restarts") == (3, 0, 0)


def test_a_bad_message_does_not_stop_the_thread(publisher, follow, index, caplog):
    engine = publisher()
    counts = follow(engine, replay=False)
    engine.publish(root(1))
    engine.publish(b"\xc1")
    engine.live.send(b"one frame")
    engine.publish(root(2))
    engine.serve_until(lambda: index.match([2]))
    assert (index.match([1]), counts("errors")) == ({}, (2,))
    assert "batch 1 cannot be read" in caplog.text


def test_an_engine_may_connect_to_us_and_subscribing_again_starts_afresh(context, publisher, index):
    with EventSubscriber(index, context=context) as subscriber:
        subscriber.subscribe("a", "inproc://ours", bind=True)
        engine = publisher("inproc://ours", connect=True)
        engine.await_subscriber()
        engine.publish(root(1))
        engine.serve_until(lambda: index.match([1]))
        subscriber.subscribe("a", "inproc://ours", bind=True)
        engine.publish(root(2))
        engine.serve_until(lambda: index.match([2]))
        assert index.match([1]) == {}


def test_ranks_at_an_ipc_path(publisher, index):
    with tempfile.TemporaryDirectory() as folder, EventSubscriber(index) as subscriber:
        engines = [publisher(f"ipc://{folder}/kv"), publisher(f"ipc://{folder}/kv_dp1")]
        subscriber.subscribe("a", f"ipc://{folder}/kv", ranks=2)
        for rank, engine in enumerate(engines):
            engine.await_subscriber()
            engine.publish(root(rank))
        engine.serve_until(lambda: (index.match([0]), index.match([1])) == ({"a@0": 1}, {"a@1": 1}))


def test_engines_that_share_one_bound_socket_are_told_apart_by_topic(context, publisher, index):
    with EventSubscriber(index, context=context) as subscriber:
        for pod in "pod-1", "pod-11":
            subscriber.subscribe(pod, "inproc://all", bind=True, topic=f"kv@{pod}")
        with pytest.raises(ValueError, match="the topic that 'pod-1' has"):
            subscriber.subscribe("other", "inproc://all", bind=True, topic="kv@pod-1")
        engines = [publisher("inproc://all", connect=True, topic=f"kv@pod-{n}@model") for n in (12, 1, 11)]
        for token, engine in enumerate(engines):
            engine.await_subscriber()
            engine.publish(root(token))
        engine.serve_until(lambda: [index.match([token]) for token in range(3)] == [{}, {"pod-1": 1}, {"pod-11": 1}])
        subscriber.unsubscribe("pod-1")
        for engine in engines:
            engine.publish(root(7))
        engine.serve_until(lambda: index.match([7]) == {"pod-11": 1})
        assert subscriber.stats()["pod-11"]["restarts"] == 0


def test_an_engine_that_stops_answering_is_forgotten_until_it_answers_again(publisher, follow, index, caplog):
    engine = publisher()
    counts = follow(engine, idle_check=0.02, replay_timeout=0.1)
    engine.publish(root(1))
    engine.serve_until(lambda: index.match([1]))
    engine.answers = False
    engine.serve_until(lambda: not index.match([1]))
    silences, warnings = counts("silences"), caplog.text.count("a: forgetting what it holds, since its engine has gone")
    assert silences == (warnings,) != (0,)
    for _ in range(2):  # it goes on asking, without a word more
        assert engine.replay.poll(10_000) and engine.replay.recv_multipart()
    assert counts("silences") == silences
    engine.answers = True
    engine.serve_until(lambda: index.match([1]))


def test_an_engine_with_no_replay_socket_is_forgotten_when_its_connection_stays_down(publisher, follow, index, caplog):
    engine, idle = publisher(), publisher()
    counts = follow(engine, replay=False, replay_timeout=0.05)
    engine.publish(root(1))
    engine.serve_until(lambda: index.match([1]))
    engine.close()
    idle.serve_until(lambda: counts("silences") == (1,))
    assert index.match([1]) == {} and "gone silent" in caplog.text


def test_an_engine_that_never_spoke_is_not_said_to_have_gone(index, caplog):
    Sequence("a", index.apply, can_replay=True).on_silence()
    assert "a: no answer; its engine is not up yet" in caplog.text and "gone silent" not in caplog.text


def test_an_unknown_medium_is_counted_and_named_once(index, caplog):
    sequence = Sequence("a", index.apply, can_replay=False)
    for number in range(2):
        sequence.on_live(number, encode_batch(root(number)).replace(b"GPU", b"TIN"))
    assert (sequence.counts["unknown_media"], caplog.text.count("unknown medium 'TIN'")) == (2, 1)


def test_a_port_can_be_bound_again_straight_after_unsubscribing(index):
    with socket.create_server(("127.0.0.1", 0)) as taken, EventSubscriber(index) as subscriber:
        endpoint = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(ValueError, match="cannot bind"):
            subscriber.subscribe("a", endpoint, bind=True)
        taken.close()
        for _ in range(20):
            subscriber.subscribe("a", endpoint, bind=True)
            subscriber.unsubscribe("a")


def test_bad_arguments_and_a_clean_stop(index):
    threads = threading.active_count()
    with pytest.raises(TypeError, match="target"):
        EventSubscriber(None)
    with EventSubscriber(index) as subscriber:
        with pytest.raises(ValueError, match="endpoint 'nonsense'"):
            subscriber.subscribe("a", "inproc://kv", replay_endpoint="nonsense")
        with pytest.raises(ValueError, match="with ranks"):
            subscriber.subscribe("a", "tcp://127.0.0.1", ranks=2)
        with pytest.raises(ValueError, match=r"5558' would be for both events and replays"):
            subscriber.subscribe("a", "tcp://127.0.0.1:5557", replay_endpoint="tcp://127.0.0.1:5558", ranks=2)
        with pytest.raises(TypeError, match="endpoint must be a str"):
            subscriber.subscribe("a", 5557)
        assert subscriber.stats() == {}
    subscriber.close()
    assert threading.active_count() == threads
    with pytest.raises(RadixError, match="closed"):
        subscriber.subscribe("a", "inproc://kv")


@pytest.mark.parametrize("keep", [3, 10_000])
def test_any_order_of_losses_restarts_and_late_answers_ends_in_the_truth(keep):
    """With no sockets, so that any interleaving can be tried. Batch n of a run stores the token run * 1000 + n."""
    for seed in range(150):
        rng, index = random.Random(seed), EventIndex()
        sequence = Sequence("a", index.apply, can_replay=True)
        run, sent, live, asked, answers = 0, [], [], None, []
        for step in range(600):
            roll = rng.random() if step < 150 else rng.uniform(0.3, 1)
            if roll < 0.01:
                run, sent = run + 1, []
                live.clear()
                answers[:] = [None] if answers else []  # a replay that was under way times out
            elif roll < 0.3:
                sent.append((len(sent), encode_batch(root(run * 1000 + len(sent)))))
                live += sent[-1:] if rng.random() < 0.8 else []
            elif roll < 0.55 and live:
                sequence.on_live(*live.pop(0))
            elif roll < 0.6:
                sequence.ask()
            elif sequence.replay is not None and sequence.replay is not asked:
                asked = sequence.replay
                answers = [batch for batch in sent[-keep:] if batch[0] >= asked.start] + ["end"]
            elif sequence.replay is not None:
                answer = answers.pop(0)
                if isinstance(answer, tuple):
                    sequence.on_replayed(*answer)
                else:
                    sequence.on_replay_end(complete=answer == "end")
        held = {token for old in range(run + 1) for token in range(old * 1000, old * 1000 + 80) if index.match([token])}
        truth = [run * 1000 + number for number, _ in sent]
        assert sequence.expected == len(sent), seed
        assert set(truth[-keep:]) <= held, seed
        assert held <= set(truth), seed


@pytest.mark.parametrize("loss", [0, 0.3])
def test_an_index_fed_over_a_socket_agrees_with_the_cache(publisher, follow, index, loss):
    engine, traffic = publisher(), Traffic(RadixCache(2, events=True), seed=1)
    counts = follow(engine, idle_check=0.01)
    for _ in range(30):
        for _ in range(15):
            traffic.step()
            engine.publish(traffic.cache.take_events(), lose=traffic.rng.random() < loss)
        engine.serve_until(lambda: counts("next_sequence") == (engine.next,))
        traffic.assert_known_to(lambda *query, **tier: index.match(*query, **tier).get("a", 0))
    assert counts("batches", "losses", "restarts", "errors") == (450, 0, 0, 0)
    assert counts("replayed")[0] >= 400 * loss


def test_a_router_follows_the_events_and_outlives_a_worker_that_has_left(publisher, caplog):
    router, engines = Router(seed=0), {"a": publisher(), "b": publisher()}
    with EventSubscriber(router) as subscriber:

        def announce(url, start):
            engines[url].publish([BlockStored(range(start, start + 100), None, range(start, start + 1600), 16)])
            engines[url].serve_until(lambda: subscriber.stats()[url]["batches"] == engines[url].next)

        for start, (url, engine) in enumerate(engines.items()):
            router.add_worker(url)
            subscriber.subscribe(url, engine.endpoint)
            engine.await_subscriber()
            announce(url, 10_000 * start)
        for url, start in [("b", 10_000), ("a", 0)]:
            with router.route(range(start, start + 1700)) as route:
                assert (route.worker.url, route.matched_tokens) == (url, 1600)
        router.remove_worker("a")
        with pytest.raises(ValueError, match="'a'"):
            subscriber.subscribe("a", engines["a"].endpoint)
        announce("a", 20_000)
        announce("b", 20_000)
        assert router.explain(range(20_000, 21_700))[0].matched == 1600
        assert "a: its events were not applied" in caplog.text


@pytest.mark.parametrize("sample", samples_titled("needs an engine"), ids=len)
def test_the_sample_in_the_manual(publisher, sample):
    engine, names = publisher(), {}
    engine.publish(block(0))
    code = sample.replace("tcp://127.0.0.1:5557", engine.endpoint)
    exec(code.replace("tcp://127.0.0.1:5657", engine.replay_endpoint), names)
    with names["subscriber"]:
        engine.serve_until(lambda: names["router"].explain(PROMPT)[0].matched == 1)


def test_a_worker_is_taken_in_place_of_its_url(publisher):
    router = Router()
    worker = router.add_worker("http://a")
    with EventSubscriber(router) as subscriber:
        subscriber.subscribe(worker, publisher().endpoint)
        assert list(subscriber.stats()) == ["http://a"]
        subscriber.unsubscribe(worker)
        assert subscriber.stats() == {}
