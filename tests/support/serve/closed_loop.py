"""From a real engine to a simulation of its own traffic, by the manual's three commands."""

import json
import subprocess
import sys
import time
from statistics import mean

from radixlib.replay import Hardware
from tests.support.processes import PATIENCE, serving, wait_for
from tests.support.serve.real_chats import CLIENTS, play

# Large enough for a prompt's work to outweigh the rest. The answers are short, since those of seeded weights are no
# text, and so have other tokens when they come back in a prompt.
SMALL_MODEL, ANSWERS = json.dumps({"num_hidden_layers": 4}), (4, 8, 16)
TURN_TOKENS, LOAD = 500, 0.4


def radixlib(*arguments):
    command = [sys.executable, "-m", "radixlib", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=PATIENCE).stdout


def check_closed_loop(engine_url, folder, *calibrate_flags):
    hardware, log = folder / "hardware.toml", folder / "requests.jsonl"
    print(radixlib("calibrate", engine_url, "--output", hardware, *calibrate_flags), hardware.read_text())

    pause = CLIENTS * TURN_TOKENS / Hardware.load(hardware).prefill_rate / LOAD
    arguments = ["-m", "radixlib", "serve", "--worker-urls", engine_url, "--request-log", str(log)]
    secret = {"RADIXLIB_LOG_SECRET": f"made up at {time.time()}"}
    with serving([*arguments, "--disable-health-check"], "/health", folder / "serve.log", secret) as url:
        usages = play(url, ANSWERS, pause, all_streamed=True)
        wait_for(lambda: log.read_text().count("\n") == len(usages))

    (result,) = json.loads(radixlib("simulate", log, "--hardware", hardware, "--workers", 1, "--json"))["results"]
    hits = sum(usage.prompt_tokens_details.cached_tokens for usage in usages if usage.prompt_tokens_details)
    hit_rate = hits / sum(usage.prompt_tokens for usage in usages)
    first_token = mean(json.loads(line)["first_token"] for line in log.read_text().splitlines())
    print(f"{len(usages)} turns. Hit rate {hit_rate:.1%}, and simulated {result['hit_rate']:.1%}.")
    print(f"Mean first token {first_token:.3f} s, and simulated {result['ttft_mean']:.3f} s.")
    assert abs(result["hit_rate"] - hit_rate) <= 0.03 and abs(result["ttft_mean"] / first_token - 1) <= 0.3
