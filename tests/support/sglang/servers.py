"""Real servers on loopback, and requests to them."""

import requests

from tests.support.processes import PATIENCE, serving
from tests.support.serve.real_chats import CACHE_TOKENS, CONTEXT
from tests.support.sglang.flags import CPU_FLAGS

CHAT_FLAGS = f"""{CPU_FLAGS} --served-model-name m --max-total-tokens {CACHE_TOKENS} --context-length {CONTEXT}
    --chunked-prefill-size 512 --load-format dummy --skip-server-warmup --sleep-on-idle --enable-cache-report"""
# Retractions are forced, and the scheduler stops if its pool's pages ever fail to add up.
SETTINGS = {"SGLANG_TEST_RETRACT": "1", "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": "1"}


def server(arguments, ready_path, log, settings=SETTINGS):
    return serving(arguments, ready_path, log, settings)


def post(url, body, **options):
    response = requests.post(url, json=body, timeout=PATIENCE, **options)
    response.raise_for_status()
    return response


def greedy(length):
    return {"temperature": 0, "max_new_tokens": length, "ignore_eos": True}
