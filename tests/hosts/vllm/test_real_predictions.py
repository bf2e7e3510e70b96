"""`radixlib serve` finds a real vLLM's KV events by itself, and then knows its hits for chats."""

import json
import os

from tests.support.processes import free_port, serving
from tests.support.serve.real_chats import TINY_MODEL, check_predictions
from tests.support.vllm.servers import CHAT_FLAGS, ENVIRONMENT, SERVER

FLAGS = f"{CHAT_FLAGS} --scheduler-cls radixlib.integrations.vllm.RadixScheduler"


def test_chats_hits_are_predicted(tmp_path):
    events = {"enable_kv_cache_events": True, "publisher": "zmq"}
    events |= {name: f"tcp://*:{free_port()}" for name in ("endpoint", "replay_endpoint")}
    flags = ["--model", os.environ["RADIXLIB_TEST_MODEL"], "--hf-overrides", TINY_MODEL, *FLAGS.split()]
    arguments = [*SERVER, *flags, "--kv-events-config", json.dumps(events)]
    with serving(arguments, "/health", tmp_path / "log", ENVIRONMENT) as url:
        check_predictions(url, "/reset_prefix_cache", tmp_path)
