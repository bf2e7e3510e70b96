"""Real servers on loopback, and requests to them."""

import requests

from tests.support.processes import PATIENCE, serving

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
