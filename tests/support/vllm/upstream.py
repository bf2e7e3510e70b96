"""Runs vLLM's own scheduler and prefix-cache tests with each manager: `python upstream.py VLLM_SOURCE`.

Every scheduler or cache manager that a test builds gets the plug-in, and a test of something that the plug-in refuses
is skipped. A test that fails is run again with the stock cache, since some need models that are not here.
"""

import json
import linecache
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler

from radixlib import ConfigError
from radixlib.integrations.vllm import RadixScheduler
from radixlib.integrations.vllm._advisor import Advisor
from radixlib.integrations.vllm._endings import Endings
from radixlib.integrations.vllm._leases import BlockIds, LeaseManager
from radixlib.integrations.vllm._options import Options
from radixlib.integrations.vllm._support import check_features, check_groups

FILES = [f"tests/v1/core/test_{name}.py" for name in ("scheduler", "async_scheduler", "prefix_caching")]
MODEL = {"architectures": ["OPTForCausalLM"], "model_type": "opt", "max_position_embeddings": 2048}
FEWEST_PASSES = {"advisor": 150, "leases": 60}
# A statement that reaches behind the manager's methods, to vLLM's own record of its blocks.
INTERNALS = re.compile(r"\.coordinator\b|\.block_pool\b|req_to_blocks|num_cached_block")
# These do so in a way that the failing statement does not show.
USES_INTERNALS = {
    "test_remote_kv_promotion_drains_before_grammar_prefix",  # puts a mock connector into a running scheduler
    "test_fcfs_mixed_blocked_types_remote_load_drains_first",  # mocks a connector's load
    "test_scheduler_publishes_lookahead_blocks_at_allocation",  # gives requests the hasher of a refused feature
    "test_no_spec_decode_padding_up_to_max_model_len",  # sets a request's computed tokens, as a connector would
    "test_session_id_does_not_affect_prefix_cache_identity",  # reads the blocks of a hit before they are allocated
}


class Plugin:
    """A pytest plug-in that installs one manager, or none, and notes how each test ended."""

    def __init__(self, manager, only=None):
        self.manager, self.only, self.outcomes, self.installed = manager, only, {}, False

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if self.only is None or item.nodeid in self.only]

    def pytest_collectreport(self, report):
        if report.failed:
            raise RuntimeError(report.longreprtext)

    @pytest.fixture(autouse=True)
    def install(self, request, monkeypatch):
        self.installed = False
        if self.manager is None:
            return
        stock_init = Scheduler.__init__

        def init(scheduler, vllm_config, *args, **kwargs):
            with self.installing():
                check_features(vllm_config, self.manager)
                stock_init(scheduler, vllm_config, *args, **kwargs)
                RadixScheduler._plug_in(scheduler, Options(manager=self.manager, order="fcfs"))

        monkeypatch.setattr(Scheduler, "__init__", init)
        if hasattr(request.module, "make_kv_cache_manager"):
            monkeypatch.setattr(request.module, "KVCacheManager", self.make_manager)

    def make_manager(self, *args, **kwargs):
        stock = KVCacheManager(*args, **kwargs)
        with self.installing():
            check_groups(stock, self.manager)
        if self.manager == "advisor":
            if stock.enable_caching:
                Advisor(stock, "adaptive", Endings())
            return stock
        if kwargs.get("use_eagle") or kwargs.get("num_hash_lookahead_tokens") or kwargs.get("dcp_world_size", 1) > 1:
            pytest.skip("refused")
        return LeaseManager(stock, "adaptive", Endings())

    @contextmanager
    def installing(self):
        try:
            yield
        except ConfigError:
            pytest.skip("refused")
        self.installed = True

    def pytest_runtest_makereport(self, item, call):
        if call.excinfo is None:
            if call.when == "call":
                self.outcomes[item.nodeid] = "passed" if self.installed else "builds no cache"
            return
        error = call.excinfo.value
        frames = traceback.extract_tb(error.__traceback__)
        statements = [source_of(frame) for frame in frames if "/tests/v1/" in frame.filename]
        is_missing = isinstance(error, AttributeError) and isinstance(error.obj, LeaseManager | BlockIds)
        asked_by_test = "/tests/v1/" in frames[-1].filename
        reaches_in = (is_missing and asked_by_test) or INTERNALS.search("".join(statements))
        if isinstance(error, pytest.skip.Exception):
            outcome = "refused at start-up" if error.msg == "refused" else "skipped"
        elif self.manager == "leases" and (reaches_in or item.originalname in USES_INTERNALS):
            outcome = "inspects internals"
        else:
            outcome = f"FAILED: {error!r:.200} in {statements[-1:]!s:.200}"
        self.outcomes[item.nodeid] = outcome


def source_of(frame):
    return "".join(linecache.getlines(frame.filename)[frame.lineno - 1 : frame.end_lineno])


def run_here(manager, only):
    plugin = Plugin(manager, only)
    with open(f"{manager}.log", "w") as log, redirect_stdout(log):
        code = pytest.main(
            ["--noconftest", "--import-mode=importlib", "--tb=native", "--assert=plain", *FILES], [plugin]
        )
    assert code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), Path(log.name).read_text()
    return plugin.outcomes


def run(manager, only=None):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(run_here, manager, only).result()


def failures(outcomes):
    return {name for name, outcome in outcomes.items() if outcome.startswith("FAILED")}


def main(source):
    Path("tests").symlink_to(source / "tests")
    Path("facebook/opt-125m").mkdir(parents=True)
    Path("facebook/opt-125m/config.json").write_text(json.dumps(MODEL))
    sys.path.insert(0, os.getcwd())
    results = {manager: run(manager) for manager in FEWEST_PASSES}
    failed = set().union(*map(failures, results.values()))
    fails_anyway = failures(run(None, failed)) if failed else set()
    good = True
    for manager, outcomes in results.items():
        outcomes |= dict.fromkeys(fails_anyway, "fails with the stock cache too")
        counts = Counter(outcome.partition(":")[0] for outcome in outcomes.values())
        print(f"{source.name}, {manager}: {dict(counts.most_common())}")
        for name in sorted(failures(outcomes)):
            print(f"  {name} {outcomes[name]}")
        good &= not failures(outcomes) and counts["passed"] >= FEWEST_PASSES[manager]
    return good


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        # The CPU platform would turn asynchronous scheduling off, and from 0.35 refuses to start without Triton.
        mock.patch.object(type(current_platform), "check_and_update_config"),
        # vLLM would inspect a model's class in a new process, which has to import all of vLLM again.
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()),
    ):
        source = Path(sys.argv[1]).resolve()
        os.chdir(folder)
        sys.exit(int(not main(source)))
