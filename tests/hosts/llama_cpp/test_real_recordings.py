"""A real llama.cpp answers as it did when the mocks' recordings were made."""

import os
import subprocess
import time
from contextlib import contextmanager, suppress

from tests.support.serve.process import free_port
from tests.support.serve.recording import CHAT, Recorder


@contextmanager
def recording(recorder, flags=""):
    recorder.port = free_port()
    flags = f"--host 127.0.0.1 --port {recorder.port} --offline -a m -t 1 -c 1024 --no-warmup {flags}"
    command = [os.environ["LLAMA_SERVER"], "-m", os.environ["LLAMA_MODEL"], *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError):
                    if recorder.ask("/health")["status"] == 200:
                        break
                time.sleep(0.1)
            yield
        finally:
            process.kill()


def test_llama_cpp_answers_as_recorded():
    recorder = Recorder()
    with recording(recorder):
        for page in "/health", "/v1/models", "/props", "/slots":
            recorder.record(page, page)
        recorder.record_routes(generate=("/completion", {"prompt": "The sky is", "n_predict": 3, "temperature": 0}))
        recorder.record("count", "/v1/messages/count_tokens", CHAT)
        recorder.record("tokenize", "/tokenize", {"content": "The sky is"})
        recorder.record("detokenize", "/detokenize", {"tokens": [15]})
        recorder.record("a route of another kind of model", "/v1/embeddings", {"model": "m", "input": "Hello"})

    with recording(recorder, "--parallel 4 --sleep-idle-seconds 1"):
        recorder.record("/props, restarted with four slots of their own", "/props")
        deadline = time.monotonic() + 60
        while '"is_sleeping":true' not in recorder.ask("/props")["body"] and time.monotonic() < deadline:
            time.sleep(0.2)
        for page in "/health", "/props":
            recorder.record(f"{page}, asleep", page)
    recorder.check("llama_cpp")
