"""`radixlib serve` finds a real SGLang's KV events by itself, and then knows its hits for chats."""

import json
import os

from tests.support.processes import free_port, serving
from tests.support.serve.real_chats import CACHE_TOKENS, CONTEXT, TINY_MODEL, check_predictions
from tests.support.sglang.flags import CPU_FLAGS, RADIXLIB

FLAGS = f"""{CPU_FLAGS} {RADIXLIB} --served-model-name m --max-total-tokens {CACHE_TOKENS} --context-length {CONTEXT}
    --chunked-prefill-size 512 --load-format dummy --skip-server-warmup --sleep-on-idle --enable-cache-report"""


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
