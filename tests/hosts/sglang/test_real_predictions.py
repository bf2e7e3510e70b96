"""`radixlib serve` finds a real SGLang's KV events by itself, and then knows its hits for chats."""

import json
import os

from tests.support.processes import free_port, serving
from tests.support.serve.real_chats import TINY_MODEL, check_predictions
from tests.support.sglang.flags import RADIXLIB
from tests.support.sglang.servers import CHAT_FLAGS

FLAGS = f"{CHAT_FLAGS} {RADIXLIB}"


def test_chats_hits_are_predicted(tmp_path):
    events = {"publisher": "zmq"} | {name: f"tcp://*:{free_port()}" for name in ("endpoint", "replay_endpoint")}
    flags = [
        "--model-path",
        os.environ["RADIXLIB_TEST_MODEL"],
        "--json-model-override-args",
        TINY_MODEL,
        *FLAGS.split(),
    ]
    arguments = ["-m", "sglang.launch_server", *flags, "--kv-events-config", json.dumps(events)]
    with serving(arguments, "/model_info", tmp_path / "log") as url:
        check_predictions(url, "/flush_cache", tmp_path)
