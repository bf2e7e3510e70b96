"""The server in front of what real vLLM, SGLang and llama.cpp have answered."""

import asyncio
import json

import pytest

from radixlib.gateway import AnswerWatcher
from tests.support.serve import mocks, pages
from tests.support.serve.mocks import chat_body, in_fleet, until
from tests.support.serve.recording import documents, fields, recorded, series
from tests.support.serve.replaying import replay

pytestmark = pytest.mark.usefixtures("either_path")

ENGINES = ["vllm", "sglang", "llama_cpp"]
QUICK = "--load-monitor-interval 0.02 --health-check-interval-secs 0.02"
ANSWERS = [f"{name}{how}" for name in ("chat", "completion", "response", "message") for how in ("", ", streamed")]
CHAT = "/v1/chat/completions"


def totals(fleet, name):
    return [getattr(stats, name) for stats in fleet.router.worker_stats()]


@pytest.mark.parametrize("engine", ENGINES)
@in_fleet
async def test_every_healthy_answer_is_passed_on_as_it_came(fleet, engine):
    await replay(fleet, engine, "chat")
    (mock,), more = fleet.engines, [] if engine == "vllm" else ["generate", "generate, streamed"]
    assert fleet.router.workers[0].capacity > 0
    for mock.says in [*ANSWERS, *more, "count", "tokenize", "detokenize"]:
        exchange = mock.exchanges[mock.says]
        assert await fleet.post(exchange["path"], exchange["request"]) == (200, exchange["body"]), mock.says
    assert totals(fleet, "failures") == [0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("engine", ENGINES)
@in_fleet
async def test_a_bad_request_goes_to_one_worker_and_blames_nobody(fleet, engine, stream):
    await replay(fleet, engine, *["too long" + ", streamed" * stream] * 3)
    assert (await fleet.post(CHAT, chat_body(stream=stream)))[0] == 400
    assert (sum(fleet.counts()), sum(totals(fleet, "failures"))) == (1, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@in_fleet
async def test_a_full_queue_is_a_refusal_however_it_is_said(fleet, engine, stream):
    await replay(fleet, engine, *(name + ", streamed" * stream for name in ("full", "chat")))
    assert [(await fleet.post(CHAT, chat_body(stream=stream)))[0] for _ in range(2)] == [200, 200]
    assert (totals(fleet, "refusals"), totals(fleet, "failures")) == ([1, 0], [0, 0])


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@in_fleet
async def test_an_abort_before_any_token_is_tried_elsewhere(fleet, engine):
    await replay(fleet, engine, "aborted, streamed", "chat, streamed")
    for _ in range(2):
        assert await fleet.post(CHAT, chat_body()) == (200, recorded(engine)["chat, streamed"]["body"])
    assert fleet.counts()[0] > 0


@pytest.mark.parametrize("engine", ENGINES)
@in_fleet
async def test_a_route_that_the_model_lacks_blames_nobody(fleet, engine):
    await replay(fleet, engine, name := "a route of another kind of model")
    exchange = recorded(engine)[name]
    assert await fleet.post(exchange["path"], exchange["request"]) == (exchange["status"], exchange["body"])
    assert (fleet.counts(), totals(fleet, "failures")) == ([1], [0])


@in_fleet
async def test_a_mistyped_model_is_asked_of_one_vllm_at_most(fleet):
    await replay(fleet, "vllm", *["another model"] * 3)
    assert (await fleet.post(CHAT, chat_body(model="other")))[0] == 404
    assert (sum(fleet.counts()), sum(totals(fleet, "failures"))) == (1, 0)


@in_fleet
async def test_a_sleeping_vllm_is_out_until_it_wakes(fleet):
    await replay(fleet, "vllm", "chat, streamed", flags=QUICK)
    (mock,), (worker,) = fleet.engines, fleet.router.workers
    mock.state = "asleep"
    await until(lambda: not worker.healthy)
    assert ((await fleet.post(CHAT, chat_body()))[0], fleet.counts()) == (503, [0])
    mock.state = None
    await until(lambda: worker.healthy)
    assert (await fleet.post(CHAT, chat_body()))[0] == 200


async def restart_with_two_processes(fleet, engine):
    """The restart must be noticed. One chat follows it."""
    await replay(fleet, engine, "chat, streamed", flags=QUICK)
    (mock,), router = fleet.engines, fleet.router
    await fleet.post(CHAT, chat_body("word " * 100))
    assert router.stats().index_size
    mock.state = "restarted with two processes"
    await until(lambda: not router.stats().index_size)
    await fleet.post(CHAT, chat_body("word " * 100))
    return mock, router


@in_fleet
async def test_sglangs_two_http_processes_are_one_start(fleet):
    mock, router = await restart_with_two_processes(fleet, "sglang")
    exchange = mock.exchanges[f"/v1/loads?include=core, {mock.state}"]
    report = json.loads(exchange["body"])
    for later in (0.01, 0, 0.01):  # each process tells its own start, to a tick of the clock
        exchange["body"] = json.dumps(report | {"process_start_time": report["process_start_time"] + later})
        await asyncio.sleep(0.1)
        assert router.stats().index_size


@in_fleet
async def test_vllm_with_two_api_processes_names_no_start_but_its_counters_show_one(fleet):
    _, router = await restart_with_two_processes(fleet, "vllm")
    await asyncio.sleep(0.1)
    assert router.stats().index_size and router.workers[0].capacity and len(router.workers) == 1


@in_fleet
async def test_what_vllm_does_not_tell_is_said_once(fleet, caplog):
    await replay(fleet, "vllm", "chat", flags=QUICK)
    fleet.engines[0].state = "restarted without statistics"
    await until(lambda: "--disable-log-stats" in caplog.text)
    await asyncio.sleep(0.1)
    assert caplog.text.count("--disable-log-stats") == 1


@pytest.mark.parametrize(("engine", "made_up"), [("sglang", pages.sglang()), ("llama_cpp", pages.llama_cpp())])
def test_the_pages_that_other_tests_vary_have_only_real_fields(engine, made_up):
    real = {name.partition("?")[0]: exchange for name, exchange in recorded(engine).items() if "," not in name}
    for path, page in made_up.items():
        assert fields([page]) - {"[].data[].root: text"} <= fields(documents(real[path])), path


def test_the_metrics_that_other_tests_vary_have_only_real_series():
    made_up = {name for name in series(pages.vllm(started=1)["/metrics"]) if "_bucket" not in name}
    assert made_up <= series(recorded("vllm")["/metrics"]["body"])


@pytest.mark.parametrize("name", ["chat", "completion", "response", "message"])
def test_the_answers_that_other_tests_break_have_only_real_fields(name):
    exchanges = [recorded(engine)[name + how] for engine in ENGINES for how in ("", ", streamed")]
    start, chunks, end, whole = mocks.ANSWERS[exchanges[0]["path"]](mocks.Engine())
    events = {"type": "text/event-stream", "body": b"".join([start, *chunks, end]).decode()}
    made_up = [*documents(events), whole]
    assert fields(made_up) <= fields([one for exchange in exchanges for one in documents(exchange)])


@pytest.mark.parametrize("engine", ENGINES)
def test_the_watcher_sees_each_real_answer_start_and_end(engine):
    for name in [*ANSWERS, *(() if engine == "vllm" else ("generate", "generate, streamed"))]:
        watcher = AnswerWatcher()
        watcher.feed(recorded(engine)[name]["body"].encode())
        watcher.close()
        assert (watcher.started, watcher.error, bool(watcher.stop_reason)) == (True, None, True), name
