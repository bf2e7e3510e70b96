"""What a release's manual shows keeps working, and what users stored with it opens whole.

Each release has a folder here. Its updates and snapshots are tested with the replicas' format, and its samples that
need a host with that host.
"""

import re
import tomllib
from dataclasses import asdict
from pathlib import Path

import pytest

from radixlib import Router
from radixlib.cli import main
from radixlib.replay import Hardware
from tests.support.manual import run_samples, samples_in
from tests.support.replay.samples import MOONCAKE, lines
from tests.support.routing.fleets import Clock

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/samples.md"))
PAGES = {
    f"{release.name} {section.split()[0]}": samples_in(section)
    for release in RELEASES
    for section in re.split(r"^## (?=[\w/-]+$)", (release / "samples.md").read_text("utf-8"), flags=re.MULTILINE)
    if samples_in(section)
}
COMMANDS = [line for release in RELEASES for line in (release / "commands.txt").read_text().splitlines()[1:]]


@pytest.mark.parametrize("page", PAGES)
def test_the_samples_of_a_page_run_in_order(page, tmp_path, child_environment):
    run_samples(PAGES[page], tmp_path, child_environment)


@pytest.mark.parametrize("line", [line for line in COMMANDS if not line.startswith("serve")])
def test_a_replay_runs(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("TRACE").write_text(lines(MOONCAKE))
    assert main([*line.split(), "--requests", "100"]) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("line", [line for line in COMMANDS if line.startswith("serve")])
def test_the_server_takes_every_flag_of_a_line(line, monkeypatch, caplog):
    started = []
    monkeypatch.setattr("radixlib.serve._command.run", lambda router, _: started.append(router))
    assert (main(line.split()), len(started[0].workers), caplog.text) == (0, line.count("http://"), "")


@pytest.mark.parametrize("answers", ["true", "false"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_hardware_file_loads_whole(release, answers, tmp_path):
    text = (release / "hardware.toml").read_text()
    (tmp_path / "stored.toml").write_text(text.replace("cache_answers = true", f"cache_answers = {answers}"))
    stated = {key: value for key, value in tomllib.loads(text).items() if key != "cache_answers"}
    assert stated.items() <= asdict(Hardware.load(tmp_path / "stored.toml")).items()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_configuration_loads_whole(release):
    stated, clock = tomllib.loads((release / "router.toml").read_text()), Clock()
    router = Router.from_config(release / "router.toml", clock=clock)
    for worker, row in zip(router.workers, stated["workers"], strict=True):
        assert {key: getattr(worker, key) for key in row} == row
    policies = router.policies
    for policy, row in (policies.default_policy, stated["policy"]), (policies.prefill_policy, stated["prefill_policy"]):
        assert {key: getattr(policy, key) for key in row} == row
    assert (policies.decode_policy.name, policies.get_policy("small").assignment_mode) == ("power_of_two", "delegate")

    router.report_load("http://c:8000", kv_usage=0.5)
    route = router.route("abcdef", "small")
    route.fail()
    assert (route.num_tokens, route.worker.state, route.worker.kv_usage) == (2, "circuit_open", 0.5)
    clock.now = 10
    router.route("abcdef", "small").release()
    assert (route.worker.state, route.worker.kv_usage) == ("ready", None)
