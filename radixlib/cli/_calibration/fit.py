"""The simulator's speeds that explain an engine's times best. No cost can be negative."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from radixlib.replay import Hardware

Array = NDArray[np.float64]


class Prefill(NamedTuple):
    """A lone request's time to its first token."""

    tokens: float
    seconds: float


class DecodeStep(NamedTuple):
    requests: float
    context: float  # of all of them together
    seconds: float


class Fit(NamedTuple):
    hardware: Hardware
    prefill_errors: Array  # relative
    decode_errors: Array


def fit(prefills: Sequence[Prefill], steps: Sequence[DecodeStep], chunk: int) -> Fit:
    requests, context, seconds = np.array(steps).T
    (lone_step, per_request, per_context), decode_errors = _costs([np.ones(len(steps)), requests - 1, context], seconds)

    tokens, seconds = np.array(prefills).T
    columns = [tokens, tokens**2 / 2, np.ones(len(tokens)), np.ceil(tokens / chunk) - 1]
    (per_token, per_pair, first_step, later_step), prefill_errors = _costs(columns, seconds)
    # Where no prompt took two steps, nothing tells a step's fixed time from a request's. A decode step's is the guess.
    step_overhead = min(first_step, later_step if tokens.max() > 2 * chunk else lone_step)
    per_token += max(later_step - first_step, 0) / chunk

    hardware = Hardware(
        prefill_rate=1 / per_token,
        attention_length=max(per_token / per_pair, 1) if per_pair else math.inf,
        prefill_chunk=chunk,
        step_overhead=step_overhead,
        request_overhead=first_step - step_overhead,
        decode_rate=1 / lone_step,
        batch_slowdown=per_request / lone_step,
        kv_read_rate=1 / per_context if per_context else math.inf,
        fit_error=float(max(prefill_errors.mean(), decode_errors.mean())),
    )
    return Fit(hardware, prefill_errors, decode_errors)


def _costs(columns: Sequence[Array], seconds: Array) -> tuple[list[float], Array]:
    """Least squares of the relative errors. The first cost is positive, and any other may be 0.

    With so few columns, trying each set of them is exact.
    """
    matrix = np.array(columns).T / seconds[:, None]
    scales = np.maximum(matrix.max(axis=0), 1e-300)
    candidates = []
    for others in itertools.product([False, True], repeat=len(columns) - 1):
        costs, used = np.zeros(len(columns)), np.array([True, *others])
        costs[used] = np.linalg.lstsq((matrix / scales)[:, used], np.ones(len(seconds)), rcond=None)[0] / scales[used]
        if (costs[used] > 0).all():
            candidates.append((costs.tolist(), np.abs(matrix @ costs - 1)))
    return min(candidates, key=lambda candidate: float(candidate[1] @ candidate[1]))
