"""Launch lines as people paste them, and flags laid over a configuration."""

import pytest

from radixlib import ConfigError, Router
from radixlib.routing._launch.flags import config_of_flags
from radixlib.routing._launch.line import read_launch_line

FLAGS = "--policy random --worker-urls http://a:8000 http://[::1]:8000"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("split", [str, str.split], ids=["line", "words"])
@pytest.mark.parametrize(
    "line",
    [
        "python -m sglang_router.launch_router {} > router.log 2>&1 &",
        "{} >>router.log 2>/dev/null </dev/null",
        "{} &> router.log",
        "smg launch {} 2>&1 | tee --append router.log",
        "cd /opt/smg && RUST_LOG=info nohup ./target/release/smg start {} ; echo done",
        "$ uv run python3.12 -u -m smg.launch_router {} || true",
        "docker run --rm --name smg --network host ghcr.io/org/smg:1.13 {}",
        "shepherd-model-gateway {}",
    ],
)
def test_the_shells_own_words_are_no_workers(line, split):
    assert read_launch_line(split(line.format(FLAGS))).words == FLAGS.split()
    router = Router.from_args(split(line.format(FLAGS)))
    assert [worker.url for worker in router.workers] == FLAGS.split()[3:]


def test_quotes_comments_and_continued_lines():
    line = """#!/bin/sh
        smg --api-key 'a > b' --host=$(hostname -I) \\ \r
            --worker-urls "http://a/?x=1&y=2" http://b#1>log # the old one: http://c"""
    words = ["--api-key", "a > b", "--host=$(hostname -I)", "--worker-urls", "http://a/?x=1&y=2", "http://b#1"]
    assert read_launch_line(line).words == words


@pytest.mark.parametrize(
    "script",
    [
        "set -e\r\nsmg launch {}\r\n\r\n# wait for it\r\necho started\r\n",
        "smg launch `# the gateway` {} > >(tee router.log) 2>&1",
        "smg launch\n--policy\n  random\n\n--worker-urls\nhttp://a:8000\nhttp://[::1]:8000\n",
        FLAGS.replace(" ", "\n"),
    ],
)
def test_a_script_of_several_lines(script):
    assert read_launch_line(script.format(FLAGS)).words == FLAGS.split()


@pytest.mark.parametrize(
    "line, cause",
    [
        ("--worker-urls $WORKERS", "only a shell can expand"),
        ("--decode http://d:${PORT}", "only a shell can expand"),
        ("--worker-urls http://w{1..4}:8000", "only a shell can expand"),
        ("--worker-urls http://a?x=1&y=2 --policy random; --port 1", "more than one command"),
        ("--worker-urls http://a:8000,http://b:8000", "not one URL"),
        ("--worker-urls http://a:8000 \u2013policy random", "not one URL"),
        ("--worker-urls \u201chttp://a:8000\u201d", "not one URL"),
        ("vllm serve model --port 1", "'vllm' is not a flag"),
        ("smg launch --cache-treshold 0.5", "did you mean '--cache-threshold'"),
        ("--flag-of-a-later-release", "unknown flag"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(line, cause):
    with pytest.raises(ConfigError, match=cause):
        Router.from_args(line)


@pytest.mark.parametrize(
    "line, named",
    [
        (
            "--parser x --no-worker-auto-recovery --engine-metrics",
            "--parser --no-worker-auto-recovery --engine-metrics",
        ),
        ("smg launch --flag-of-a-later-release 5", "--flag-of-a-later-release"),
        ("smg serve --tensor-parallel-size 2 -tp 2 --router-policy random", "--tensor-parallel-size -tp"),
        ("--policy random --cache-match-threshold 0.5 --max-idle-secs 5", "--cache-match-threshold --max-idle-secs"),
        ("--disable-circuit-breaker --cb-failure-threshold 1", "--cb-failure-threshold"),
        ("--policy passthrough", "--policy passthrough (round_robin stands in)"),
    ],
)
def test_a_flag_without_effect_is_named_in_the_one_warning(line, named):
    with pytest.warns(UserWarning) as warned:
        Router.from_args(line)
    assert [str(warning.message).partition(": ")[2] for warning in warned] == [named]


@pytest.mark.filterwarnings("error")
def test_an_option_that_one_policy_of_the_line_has_applies():
    router = Router.from_args("--policy random --prefill-policy cache_aware --cache-threshold 0.5 --chars-per-token 3")
    assert (router.policies.prefill_policy.cache_threshold, router.chars_per_token) == (0.5, 3)


@pytest.mark.parametrize("more, mode", [("", "delegate"), ("--assignment-mode min_load", "min_load")])
def test_a_new_sticky_key_is_placed_by_the_underlying_policy(more, mode):
    assert Router.from_args(f"--routing-key-override {more}").policies.default_policy.assignment_mode == mode


@pytest.mark.filterwarnings("error")
def test_flags_are_laid_over_a_configuration():
    base = {
        "policy": {"name": "cache_aware", "block_size": 8},
        "circuit_breaker": {"trials": 2},
        "workers": [{"url": "a", "max_load": 4}],
    }
    assert config_of_flags("--cache-threshold 0.5 --cb-failure-threshold 1 --worker-urls b", base) == {
        "policy": {"name": "cache_aware", "block_size": 8, "cache_threshold": 0.5},
        "circuit_breaker": {"trials": 2, "failure_threshold": 1},
        "workers": [{"url": "a", "max_load": 4}, {"url": "b"}],
    }
    assert config_of_flags("--policy random", base)["policy"] == {"name": "random"}
    assert config_of_flags([], {})["policy"] == {"name": "least_delay"}
    assert Router.from_config(config_of_flags([], base)).worker("a").max_load == 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("base", [{}, {"policy": "least_delay"}])
@pytest.mark.parametrize("flag", ["--cache-threshold", "--cache-match-threshold", "--balance-abs-threshold"])
def test_an_option_of_the_gateways_default_policy_implies_it(flag, base):
    policy = config_of_flags(f"{flag} 1 --block-size 16", base)["policy"]
    assert (policy.pop("name"), policy.pop("block_size"), list(policy.values())) == ("cache_aware", 16, [1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("line", ["--max-tree-size 9", "--prefill-policy cache_aware --cache-threshold 0.5"])
def test_an_option_that_applies_anyway_implies_nothing(line):
    assert config_of_flags(line, {})["policy"]["name"] == "least_delay"


@pytest.mark.filterwarnings("error")
def test_an_option_wins_over_every_policy_of_the_file():
    tuned = {"name": "cache_aware", "cache_threshold": 0.9}
    base = {"policy": {"name": "manual", "fallback": tuned}, "models": {"m": {"policy": tuned}}}
    config = config_of_flags("--cache-threshold 0.5", base)
    assert config["policy"]["fallback"] == config["models"]["m"]["policy"] == tuned | {"cache_threshold": 0.5}


def test_a_mistake_in_the_base_is_named_with_its_file(tmp_path):
    (tmp_path / "router.toml").write_text('polcy = "random"')
    with pytest.raises(ConfigError, match=r"router\.toml: unknown key 'polcy'"):
        config_of_flags([], tmp_path / "router.toml")
