"""A real vLLM is calibrated, recorded and simulated: `make test-closed-loop`."""

import os

from tests.support.processes import serving
from tests.support.serve.closed_loop import SMALL_MODEL, check_closed_loop
from tests.support.vllm.servers import CHAT_FLAGS, ENVIRONMENT, SERVER


def test_the_simulation_agrees_with_the_engine(tmp_path):
    flags = ["--model", os.environ["RADIXLIB_TEST_MODEL"], "--hf-overrides", SMALL_MODEL, *CHAT_FLAGS.split()]
    with serving([*SERVER, *flags], "/health", tmp_path / "log", ENVIRONMENT) as url:
        check_closed_loop(url, tmp_path, "--prefill-chunk", 512)
