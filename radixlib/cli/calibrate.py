"""`radixlib calibrate`."""

import argparse
import asyncio
import json
import os
import sys
from dataclasses import asdict, replace
from functools import partial
from urllib.parse import urlsplit

from radixlib import RadixError
from radixlib import _units as units
from radixlib.cli._calibration.fit import Fit, fit
from radixlib.cli.arguments import one
from radixlib.replay import Hardware
from radixlib.replay._labels import printable
from radixlib.replay._output import check_output_path, write_whole

ABOUT = "time an idle vLLM, SGLang or llama.cpp, and write a hardware file for simulate and plan"

_MOST_ERROR = 0.15
_USUAL_CONTEXT = 4096  # for an engine that does not tell its own
_UNMEASURED = ("transfer_rate", "host_rate")


def add_options(command: argparse.ArgumentParser) -> None:
    add, count = command.add_argument, one(units.parse_count)
    add("url", metavar="URL", help="the engine's root, such as http://gpu-1:8000")
    add("--output", required=True, metavar="FILE", help="the hardware file to write")
    add("--gpus", type=count, metavar="N", help="that the engine uses, so that a plan can count them")
    add("--model", metavar="NAME", help="to ask for (default: the first that the engine lists)")
    add("--api-key", metavar="KEY", help="the engine's, or RADIXLIB_WORKER_API_KEY")
    add("--capacity", type=count, metavar="TOKENS", help="its KV cache, if it does not tell")
    chunk = "the prompt tokens that it computes in a step (default: %(default)s)"
    add("--prefill-chunk", type=count, default=Hardware.prefill_chunk, metavar="TOKENS", help=chunk)


def run(options: argparse.Namespace) -> int:
    if (url := urlsplit(options.url)).scheme not in ("http", "https") or not url.hostname:
        raise ValueError("the URL must be an engine's root, such as http://gpu-1:8000")
    if 0 in (options.gpus, options.capacity, options.prefill_chunk):
        raise ValueError("--gpus, --capacity and --prefill-chunk must be at least 1")
    check_output_path(options.output, "the hardware file")
    found = asyncio.run(_measure(options))
    errors = (
        f"The mean (and worst) error is {found.prefill_errors.mean():.0%} ({found.prefill_errors.max():.0%}) for a "
        f"first token, and {found.decode_errors.mean():.0%} ({found.decode_errors.max():.0%}) for a decode step."
    )
    if (found.hardware.fit_error or 0) > _MOST_ERROR:
        raise RadixError(f"the fit is poor, so nothing is written. {errors} Is the machine busy with other work?")
    write_whole(options.output, f"# From radixlib calibrate. {errors}\n{_as_toml(found.hardware)}".encode())
    print(f"Wrote {printable(options.output)}. {errors}")
    return 0


async def _measure(options: argparse.Namespace) -> Fit:
    from radixlib.cli._calibration.measure import Stopwatch  # these need the `serve` extra
    from radixlib.serve.timing import TimedEngine

    key = options.api_key or os.environ.get("RADIXLIB_WORKER_API_KEY")
    if key is not None and not key.isprintable():
        raise ValueError("the API key has a control character")
    async with TimedEngine(options.url, key) as engine:
        facts = await engine.read_facts()
        if not (model := options.model or next((card["id"] for card in facts.models if not card.get("parent")), None)):
            raise RadixError("the engine lists no model; give its root, without /v1, or name one with --model")
        if not (capacity := options.capacity or next((rank.capacity for rank in facts.ranks), None)):
            raise RadixError("the engine does not tell the size of its KV cache; give it with --capacity")
        stopwatch = Stopwatch(engine, model, partial(print, file=sys.stderr, flush=True))
        await stopwatch.run(facts.context or min(capacity, _USUAL_CONTEXT), capacity)
    found = fit(stopwatch.prefills, stopwatch.steps, options.prefill_chunk)
    return found._replace(hardware=replace(found.hardware, capacity=capacity, gpus=options.gpus, name=printable(model)))


def _as_toml(hardware: Hardware) -> str:
    def spelt(value: object) -> str:
        return f"{float(f'{value:.4g}')}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)

    stated = {key: value for key, value in asdict(hardware).items() if value is not None and key not in _UNMEASURED}
    return "".join(f"{key} = {spelt(value)}\n" for key, value in stated.items())
