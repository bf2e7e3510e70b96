"""How well the router, its queue and the workers' eviction decide, in a simulated fleet.

The workers are the preset llama-70b-h100x4, and each turn waits for the answer before it. The times are simulated, so
they are the same on every machine. Run it as `python -m benchmarks.fleet.decisions`; the options choose a part.
"""

from benchmarks.fleet.decisions.settings import Setting, run

__all__ = ["Setting", "run"]
