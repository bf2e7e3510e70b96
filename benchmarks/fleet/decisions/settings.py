"""A fleet with its traffic, and one simulation of it."""

from typing import Any, NamedTuple

from benchmarks.harness import traffic
from radixlib._units import format_count
from radixlib.replay import Hardware, SimulationResult, simulate

HARDWARE = "llama-70b-h100x4"
PRESET_CAPACITY = Hardware.load(HARDWARE).capacity
TRACE_FOR_SEED = {"chat": traffic.chat, "rag": traffic.rag, "synthetic": lambda _: traffic.synthetic()}
AGENT_FOLDERS = {"agents": traffic.AGENTS, "longer": traffic.LONGER_AGENTS}


class Setting(NamedTuple):
    traffic: str
    pace: float
    capacity: int = 1_000_000
    workers: int = 8
    kind: str = ""  # "mixed": every other worker has half the speed; "split": half as many again only decode
    sessions: int = 0  # so many whole sessions of the longer agents, of which `pace` start in a second

    @property
    def name(self) -> str:
        load = f"{self.sessions}-at-{self.pace:g}" if self.sessions else f"x{self.pace:g}"
        return "-".join(filter(None, [self.traffic, self.kind, f"{self.workers}x{format_count(self.capacity)}", load]))

    @property
    def is_agents(self) -> bool:
        return self.traffic in AGENT_FOLDERS


def run(setting: Setting, *, seed: int = 0, pace: float = 1, share: float = 1, **options: Any) -> SimulationResult:
    """One simulation, of the first `share` of the traffic. `options` are those of `simulate`."""
    pace *= setting.pace
    if setting.sessions:
        trace, speedup = traffic.whole_sessions(pace, round(share * setting.sessions), seed), 1.0
    elif setting.is_agents:
        runs = round(share * traffic.AGENT_RUNS)
        trace, speedup = traffic.agents(pace, runs, seed, AGENT_FOLDERS[setting.traffic]), 1.0
    else:
        trace, speedup = TRACE_FOR_SEED[setting.traffic](seed), pace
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
