"""A fleet with its traffic, and one simulation of it."""

from typing import Any, NamedTuple

from benchmarks.harness import traffic
from radixlib._units import format_count
from radixlib.replay import SimulationResult, simulate

HARDWARE = "llama-70b-h100x4"


class Setting(NamedTuple):
    traffic: str
    pace: float
    capacity: int = 1_000_000
    workers: int = 8
    kind: str = ""  # "mixed": every other worker has half the speed; "split": half as many again only decode

    @property
    def name(self) -> str:
        parts = [self.traffic, self.kind, f"{self.workers}x{format_count(self.capacity)}", f"x{self.pace:g}"]
        return "-".join(filter(None, parts))


def run(setting: Setting, *, seed: int = 0, pace: float = 1, share: float = 1, **options: Any) -> SimulationResult:
    """One simulation, of the first `share` of the traffic. `options` are those of `simulate`."""
    if setting.traffic == "agents":
        trace, speedup = traffic.agents(setting.pace * pace, round(share * traffic.AGENT_RUNS), seed), 1.0
    else:
        trace, speedup = getattr(traffic, setting.traffic)(), setting.pace * pace
        trace = trace if share == 1 else trace[: round(share * len(trace))]
    speeds = (1, 0.5) if setting.kind == "mixed" else (1,)
    workers = [{"url": f"http://{speed}", "metadata": {"simulated_speed": speed}} for speed in speeds]
    return simulate(
        trace,
        config={"workers": workers},
        hardware=HARDWARE,
        workers=setting.workers,
        decode_workers=setting.workers // 2 if setting.kind == "split" else 0,
        capacity=setting.capacity,
        speedup=speedup,
        closed_loop=setting.traffic != "rag",  # its only sessions are batch jobs, which wait for nothing
        seed=seed,
        **options,
    )
