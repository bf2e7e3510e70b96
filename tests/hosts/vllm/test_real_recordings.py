"""A real vLLM answers as it did when the mocks' recordings were made. Run by `make test-vllm`."""

import json
import os
from contextlib import contextmanager

from tests.support.processes import wait_for
from tests.support.serve.recording import CHAT, COMPLETION, ENDLESS, Recorder
from tests.support.vllm.servers import SERVER, SETTINGS, serving

STREAMED = {"stream": True}
COMMAND = ["-m", "tests.support.vllm.command", "serve"]
ENDPOINTS = {"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}
EVENTS = ["--kv-events-config", json.dumps({"enable_kv_cache_events": True, "publisher": "zmq", **ENDPOINTS})]


@contextmanager
def recording(recorder, log, *flags, server=SERVER):
    flags = ["--model", os.environ["RADIXLIB_TEST_MODEL"], *SETTINGS.split(), "--served-model-name", "m", *flags]
    with serving([*server, *flags], log) as client:
        recorder.port = int(client.url.rpartition(":")[2])
        yield client


def test_vllm_answers_as_recorded(tmp_path):
    recorder = Recorder()
    with recording(recorder, tmp_path / "log", "--max-num-seqs", "1", "--max-num-queued-reqs", "2", *EVENTS) as client:
        recorder.record_routes()
        for page in "/health", "/v1/models", "/metrics", "/kv_event_sources":
            recorder.record(page, page)
        recorder.record("hidden reasoning", "/v1/chat/completions", CHAT | STREAMED | {"include_reasoning": False})
        recorder.record("count", "/v1/messages/count_tokens", CHAT)
        recorder.record("tokenize", "/tokenize", COMPLETION)
        recorder.record("detokenize", "/detokenize", {"model": "m", "tokens": [15]})
        recorder.record("a route of another kind of model", "/v1/embeddings", {"model": "m", "input": "Hello"})

        running = recorder.begin("/v1/chat/completions", ENDLESS | STREAMED)
        waiting = recorder.begin("/v1/chat/completions", ENDLESS | STREAMED)
        wait_for(lambda: client.metric("num_requests_running") == client.metric("num_requests_waiting") == 1)
        recorder.record("full", "/v1/chat/completions", CHAT)
        recorder.record("full, streamed", "/v1/chat/completions", CHAT | STREAMED)
        client.post("/sleep?level=0")
        running()
        recorder.exchanges["aborted, streamed"] = waiting()
        for page in "/health", "/metrics":
            recorder.record(f"{page}, asleep", page)

    with recording(recorder, tmp_path / "log", "--disable-log-stats"):
        recorder.record("/metrics, restarted without statistics", "/metrics")

    with recording(recorder, tmp_path / "log", "--api-server-count", "2", server=COMMAND) as client:
        for _ in range(8):  # each on a connection of its own, so that both processes get some
            recorder.ask("/v1/completions", COMPLETION)
        served = [client.metric("prompt_tokens_total") for _ in range(8)]
        assert served == [8 * 3] * 8, "each process tells the total of all"
        recorder.record("/metrics, restarted with two processes", "/metrics")
    recorder.check("vllm")
