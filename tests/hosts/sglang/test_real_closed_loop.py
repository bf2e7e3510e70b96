"""A real SGLang is calibrated, recorded and simulated: `make test-closed-loop`."""

import os

from tests.support.processes import serving
from tests.support.serve.closed_loop import SMALL_MODEL, check_closed_loop
from tests.support.sglang.servers import CHAT_FLAGS


def test_the_simulation_agrees_with_the_engine(tmp_path):
    model = ["--model-path", os.environ["RADIXLIB_TEST_MODEL"], "--json-model-override-args", SMALL_MODEL]
    with serving(["-m", "sglang.launch_server", *model, *CHAT_FLAGS.split()], "/model_info", tmp_path / "log") as url:
        check_closed_loop(url, tmp_path, "--prefill-chunk", 512)
