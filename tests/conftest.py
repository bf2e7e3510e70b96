import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import radixlib
from radixlib.cache.eviction.policy import _CATALOG as EVICTION_CATALOG
from radixlib.routing.policy import CATALOG as ROUTING_CATALOG

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

TRACES = Path(os.environ.get("RADIXLIB_TRACES") or Path(__file__).resolve().parents[2] / "shared" / "traces")


@pytest.fixture(autouse=True)
def own_policy_names(monkeypatch):
    """A policy that one test registers is unknown to the next."""
    for catalog in EVICTION_CATALOG, ROUTING_CATALOG:
        monkeypatch.setattr(catalog, "_entries", dict(catalog._entries))


@pytest.fixture(scope="session")
def traces():
    """The folder of public traces, which is not part of the repository."""
    if not TRACES.is_dir():
        pytest.skip(f"the public traces are not at {TRACES}; set RADIXLIB_TRACES to their folder")
    return TRACES


@pytest.fixture
def child_environment():
    """An environment in which a child process imports the radixlib that is under test."""
    return {**os.environ, "PYTHONPATH": str(Path(radixlib.__file__).parents[1])}
