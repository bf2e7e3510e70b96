"""A real SGLang answers as it did when the mocks' recordings were made."""

import json
import os
from contextlib import contextmanager

from tests.support.serve.recording import CHAT, COMPLETION, ENDLESS, Recorder
from tests.support.sglang.flags import CPU_FLAGS, HOST_TIER
from tests.support.sglang.servers import server

FLAGS = (
    f"{CPU_FLAGS} --served-model-name m --max-total-tokens 512 --context-length 256 --skip-server-warmup "
    "--sleep-on-idle --enable-cache-report --max-running-requests 1 --max-queued-requests 1"
)
EVENTS = '--kv-events-config {"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
LOADS, STREAMED = "/v1/loads?include=core", {"stream": True}


@contextmanager
def recording(recorder, log, flags=""):
    arguments = ["-m", "tests.support.sglang.host_tier_server", "--model-path", os.environ["RADIXLIB_TEST_MODEL"]]
    with server([*arguments, *f"{FLAGS} {flags}".split()], "/model_info", log, {}) as url:
        recorder.port = int(url.rpartition(":")[2])
        yield


def test_sglang_answers_as_recorded(tmp_path):
    recorder = Recorder()

    def loads():
        return json.loads(recorder.ask(LOADS)["body"])

    with recording(recorder, tmp_path / "log", f"{EVENTS} {HOST_TIER}"):
        generate = {"text": "The sky is", "sampling_params": {"max_new_tokens": 3, "temperature": 0}}
        recorder.record_routes(generate=("/generate", generate))
        for page in "/health", "/v1/models", LOADS, "/server_info":
            recorder.record(page, page)
        recorder.record("count", "/v1/messages/count_tokens", CHAT)
        recorder.record("tokenize", "/tokenize", COMPLETION)
        recorder.record("detokenize", "/detokenize", {"model": "m", "tokens": [15]})
        recorder.record("a route of another kind of model", "/v1/embeddings", {"model": "m", "input": "Hello"})

        def count(name):
            return sum(load[name] for load in loads()["loads"])

        running = recorder.begin("/v1/chat/completions", ENDLESS | STREAMED)
        waiting = recorder.begin("/v1/chat/completions", ENDLESS | STREAMED, lambda: count("num_waiting_reqs"))
        recorder.record("full", "/v1/chat/completions", CHAT)
        recorder.record("full, streamed", "/v1/chat/completions", CHAT | STREAMED)
        recorder.ask("/abort_request", {"abort_all": True})
        running()
        recorder.exchanges["aborted, streamed"] = waiting()

    with recording(recorder, tmp_path / "log", "--tokenizer-worker-num 2"):
        recorder.ask("/v1/completions", COMPLETION)  # so that it has a load to report
        recorder.record(f"{LOADS}, restarted with two processes", LOADS)
    recorder.check("sglang")
