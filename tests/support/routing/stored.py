"""The updates and snapshots that release 0.2.0 wrote. Every later release must read them, so never write them again."""

from pathlib import Path

SAMPLES = Path(__file__).parents[2] / "released/0.2.0/replicas"
POLICIES = {"blocks": {"name": "manual", "fallback": "least_delay"}, "exact": "cache_aware"}
