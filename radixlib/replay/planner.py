"""The search for the smallest fleet that meets a latency target."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from radixlib._core.arguments import check_flag, check_int, check_number
from radixlib._units import format_share
from radixlib.replay._bounds.best_case import BestCase
from radixlib.replay._common.runs import check_capacity, warmup_requests
from radixlib.replay._simulation.fleet import MAX_WORKERS, Fleet, build_fleet, lists_all_hardware, lists_split_pools
from radixlib.replay.hardware import DEFAULT_PRESET, as_hardware
from radixlib.replay.measures import SimulationResult
from radixlib.replay.simulator import simulate
from radixlib.replay.target import Target
from radixlib.replay.trace import Trace, check_trace

# A fleet is not grown further once its workers have fewer requests than this on average, and the last growth gained
# less than that share of the requests.
_IDLE = 0.25
_NO_GAIN = 0.001
_HEADROOM = 2  # the first fleet tried has this many times the workers that the least possible prefill work needs


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The answer to a search by `plan`."""

    target: Target
    share: float
    best: SimulationResult
    """The smallest fleet that meets the target or, if none does, the one that came closest."""
    reason: str | None
    """Why no fleet meets the target; None if one does."""
    gpus: int | None
    """In the best fleet, if the hardware says how many a worker has."""
    tried: tuple[SimulationResult, ...]
    """Every fleet that was simulated."""
    spare: int = 0
    """The workers in each pool of the best fleet that may be down."""
    without_spares: SimulationResult | None = None
    """The best fleet while they are; None if no fleet meets the target."""

    @property
    def size(self) -> int:
        """The workers of the best fleet, in both pools."""
        return _size_of(self.best)


def plan(
    trace: Trace,
    target: Target,
    *,
    share: float = 0.9,
    split: bool = False,
    spare: int = 0,
    workers: Iterable[int] | None = None,
    decode_workers: Iterable[int] | None = None,
    on_result: Callable[[SimulationResult], object] | None = None,
    **options: Any,
) -> Plan:
    """The smallest fleet in which `share` of the requests meet `target`. `options` are those of `simulate`.

    They must give the `hardware`. A fleet that does not keep up with the arrivals is no answer, whatever the target.

    With `split`, or a `config` that has split pools, both pools are sized, for the fewest workers in all. `workers`
    and `decode_workers` limit the sizes to choose from. The search assumes that more workers never do worse.
    With `spare`, the fleet must meet the target while so many workers of each pool are down.
    `on_result` is called with each fleet's result as soon as it has been simulated.
    """
    check_trace(trace)
    if not isinstance(target, Target):
        raise TypeError(f"target must be a Target, not {target!r}")
    share = check_number(share, "share", 1e-9, 1)
    if options.get("hardware") is None and not lists_all_hardware(options.get("config")):
        raise ValueError(f"a plan is only as good as its hardware, so give that, as in hardware={DEFAULT_PRESET!r}")
    any_size = range(1, MAX_WORKERS + 1)
    sizes = any_size if workers is None else _sizes("workers", workers, 1)
    if decode_workers is not None:
        decode_sizes = _sizes("decode_workers", decode_workers, int(check_flag(split, "split")))
    else:
        decode_sizes = any_size if check_flag(split, "split") or lists_split_pools(options.get("config")) else [0]

    if spare := check_int(spare, "spare", 0, MAX_WORKERS - 1):
        sizes = [size - spare for size in sizes if size > spare]
        decode_sizes = [size and size - spare for size in decode_sizes if not 0 < size <= spare]
        if not (sizes and decode_sizes):
            raise ValueError(f"no size to choose from has more workers than the {spare:,} that are spare")

    search = _Search(trace, target, share, options, on_result)
    # Joining the pools is not one more step towards fewer decode workers, so it is searched apart.
    kinds = [decode_sizes] if decode_sizes[0] else [kind for kind in ([0], decode_sizes[1:]) if kind]
    reasons = [search.run(sizes, kind) for kind in kinds]
    least = None
    if met := [result for result in search.in_order() if _meets(result, share)]:
        least = min(
            met, key=lambda result: (_size_of(result) + spare * bool(result.decode_workers), -_share_of(result))
        )
        best = search.result(least.workers + spare, least.decode_workers and least.decode_workers + spare)
    else:
        best = max(search.in_order(), key=lambda result: (result.keeps_up, _share_of(result)))
    fleet = search.fleet(best.workers, best.decode_workers)
    gpus = [member.hardware.gpus or 0 for member in fleet.prefill + fleet.decode]
    return Plan(
        target=target,
        share=share,
        best=best,
        reason=None if met else reasons[0],
        gpus=sum(gpus) if all(gpus) else None,
        tried=search.in_order(),
        spare=spare,
        without_spares=least,
    )


def _sizes(name: str, sizes: Iterable[int], least: int) -> Sequence[int]:
    if not isinstance(sizes, Iterable):
        raise TypeError(f"{name} must be a list of sizes to choose from, not {sizes!r}")
    if not (checked := sorted({check_int(size, name, least, MAX_WORKERS) for size in sizes})):
        raise ValueError(f"{name} must have at least one size to choose from")
    return checked


def _size_of(result: SimulationResult) -> int:
    return result.workers + result.decode_workers


def _share_of(result: SimulationResult) -> float:
    return result.within_target or 0


def _meets(result: SimulationResult, share: float) -> bool:
    return result.keeps_up and _share_of(result) >= share


class _Search:
    def __init__(
        self,
        trace: Trace,
        target: Target,
        share: float,
        options: dict[str, Any],
        on_result: Callable[[SimulationResult], object] | None,
    ) -> None:
        self._trace = trace
        self._target = target
        self._share = share
        self._on_result = on_result
        self._options: dict[str, Any] = options | {"hardware": as_hardware(options.get("hardware"))}
        self.results: dict[tuple[int, int], SimulationResult] = {}

    def fleet(self, workers: int, decode_workers: int) -> Fleet:
        capacity = self._options.get("capacity")
        return build_fleet(
            workers=workers,
            decode_workers=decode_workers,
            capacity=None if capacity is None else check_capacity(self._trace, capacity),
            config=self._options.get("config"),
            hardware=self._options["hardware"],
        )

    def in_order(self) -> tuple[SimulationResult, ...]:
        return tuple(sorted(self.results.values(), key=_size_of))

    def run(self, sizes: Sequence[int], decode_sizes: Sequence[int]) -> str | None:
        """Simulates fleets until the smallest is among them. Returns why none meets the target, if none does."""
        warmup = warmup_requests(self._trace, self._options.get("warmup", 0))
        best_case = BestCase(self._trace, self.fleet(sizes[-1], decode_sizes[-1]), warmup)
        speedup = check_number(self._options.get("speedup", 1), "speedup", 1e-3, 1e9)
        span = (self._trace.times[-1] - self._trace.times[warmup]) / speedup
        guess = math.ceil(_HEADROOM * best_case.prefill_work() / (span + min(self._target.ttft, 60)))
        fleet = _at_least(sizes, guess), _at_least(decode_sizes, guess // 2)
        if obstacle := best_case.obstacle(self._target, self._share):
            self.result(*fleet)
            return obstacle

        before = -math.inf
        while not self._meets(*fleet):
            result = self.result(*fleet)
            larger = _at_least(sizes, 2 * fleet[0]), _at_least(decode_sizes, 2 * fleet[1])
            is_idle = result.keeps_up and _requests_per_worker(result) < _IDLE
            is_spent = is_idle and _share_of(result) < before + _NO_GAIN
            if is_spent or larger == fleet:
                return self._shortfall(result, best_case, is_spent)
            fleet, before = larger, _share_of(result)
        self._shrink(sizes, decode_sizes, sum(fleet))
        return None

    def _shrink(self, sizes: Sequence[int], decode_sizes: Sequence[int], total: int) -> None:
        """Finds the smallest fleet, given one of `total` workers that meets the target.

        Each pool has a least size, which it needs however large the other is. From the least prefill pool upwards,
        each is tried with the most decode workers that would still make a smaller fleet than the best so far.
        """
        sizes = sizes[: bisect_right(sizes, total - decode_sizes[0])]
        decode_sizes = decode_sizes[: bisect_right(decode_sizes, total - sizes[0])]
        sizes = _from_first(sizes, lambda size: self._suffices(size, decode_sizes[-1]))
        if len(decode_sizes) == 1:
            return
        decode_sizes = _from_first(decode_sizes, lambda size: self._suffices(sizes[-1], size))
        for size in sizes:
            fewer = decode_sizes[: bisect_left(decode_sizes, total - size)]
            if fewer and self._meets(size, fewer[-1]):
                total = size + _from_first(fewer, partial(self._meets, size))[0]

    def _suffices(self, workers: int, decode_workers: int) -> bool:
        """As `_meets`, but without a simulation where a fleet that is smaller in both pools is known to."""
        smaller = (fleet for fleet in list(self.results) if fleet[0] <= workers and fleet[1] <= decode_workers)
        return any(self._meets(*fleet) for fleet in smaller) or self._meets(workers, decode_workers)

    def _meets(self, workers: int, decode_workers: int) -> bool:
        return _meets(self.result(workers, decode_workers), self._share)

    def result(self, workers: int, decode_workers: int) -> SimulationResult:
        if (workers, decode_workers) not in self.results:
            self.results[workers, decode_workers] = simulate(
                self._trace, workers=workers, decode_workers=decode_workers, target=self._target, **self._options
            )
            if self._on_result:
                self._on_result(self.results[workers, decode_workers])
        return self.results[workers, decode_workers]

    def _shortfall(self, result: SimulationResult, best_case: BestCase, is_idle: bool) -> str:
        size, share = _size_of(result), format_share(_share_of(result))
        if not result.keeps_up:
            return f"the largest fleet to choose from, of {size:,}, falls ever further behind the arrivals"
        if not is_idle:
            return f"the largest fleet to choose from, of {size:,}, has {share} of the requests within it"
        reason = f"even {size:,} mostly idle workers have only {share} of the requests within it"
        if slow := best_case.slow_without_hits(self._target):
            return f"{reason}; {slow}, and the fleet's hit rate is {result.hit_rate:.1%}"
        return f"{reason}, since the policy sends requests to busy workers"


def _at_least(sizes: Sequence[int], size: int) -> int:
    """The first of `sizes` from `size` up, or else the last."""
    return sizes[min(bisect_left(sizes, size), len(sizes) - 1)]


def _from_first(sizes: Sequence[int], suffices: Callable[[int], bool]) -> Sequence[int]:
    """`sizes` from the first that suffices. The last is known to."""
    return sizes[bisect_left(sizes, True, hi=len(sizes) - 1, key=suffices) :]


def _requests_per_worker(result: SimulationResult) -> float:
    """By Little's law."""
    in_flight = result.requests_per_second * result.ttft_mean + result.output_tokens_per_second * result.tpot_mean
    return in_flight / _size_of(result)
