"""`radixlib serve` finds a real vLLM's KV events by itself, and then knows its hits for chats."""

import json
import os

from tests.support.processes import free_port, serving
from tests.support.serve.real_chats import CACHE_TOKENS, CONTEXT, TINY_MODEL, check_predictions
from tests.support.vllm.servers import ENVIRONMENT, SERVER

BLOCK = 32
FLAGS = f"""--served-model-name m --enforce-eager --dtype float32 --max-model-len {CONTEXT} --block-size {BLOCK}
    --num-gpu-blocks-override {CACHE_TOKENS // BLOCK} --kv-cache-memory-bytes {64 << 20} --gpu-memory-utilization 0.1
    --max-num-batched-tokens 512 --enable-prefix-caching --enable-prompt-tokens-details --load-format dummy
    --distributed-executor-backend uni --scheduler-cls radixlib.integrations.vllm.RadixScheduler"""


def test_chats_hits_are_predicted(tmp_path):
    events = {"enable_kv_cache_events": True, "publisher": "zmq"}
    events |= {name: f"tcp://*:{free_port()}" for name in ("endpoint", "replay_endpoint")}
    flags = ["--model", os.environ["RADIXLIB_TEST_MODEL"], "--hf-overrides", TINY_MODEL, *FLAGS.split()]
    arguments = [*SERVER, *flags, "--kv-events-config", json.dumps(events)]
    with serving(arguments, "/health", tmp_path / "log", ENVIRONMENT) as url:
        check_predictions(url, "/reset_prefix_cache", tmp_path)
