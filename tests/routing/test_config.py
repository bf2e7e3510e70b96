"""Configuration files and launch flags."""

import json
import tomllib

import pytest

from radixlib import ConfigError, Router
from tests.support.routing.fleets import Clock, pick

TOML = """
policy = "least_delay"
decode_policy = "power_of_two"
chars_per_token = 2
circuit_breaker = { failure_threshold = 1 }

[models."小-model"]
policy = { name = "cache_aware", cache_threshold = 0.5 }

[[workers]]
url = "http://a:8000"
role = "prefill"
capacity = 3_000_000

[[workers]]
url = "http://b:8000"
role = "decode"
metadata = { zone = "b" }
"""
JSON = json.dumps(tomllib.loads(TOML) | {"prefill_policy": None}, indent=1, ensure_ascii=False)


@pytest.mark.parametrize("text", [TOML, JSON], ids=["toml", "json"])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding, newline):
    path = tmp_path / "router.conf"
    path.write_text(text, encoding=encoding, newline=newline)
    router = Router.from_config(path)
    assert (router.policies.decode_policy.name, router.policies.get_policy("小-model").cache_threshold) == (
        "power_of_two",
        0.5,
    )
    route = router.route("abcd")
    assert (route.num_tokens, route.worker.capacity, route.decode_worker.metadata) == (2, 3_000_000, {"zone": "b"})
    route.fail()
    assert route.worker.state == "circuit_open"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"polcy": "random"}, "unknown key 'polcy'; did you mean 'policy'"),
        ({"decode_policy": "power_of_too"}, "decode_policy: .* did you mean 'power_of_two'"),
        ({"policy": 3}, "policy: routing policy must be a name"),
        ({"models": {"m": {"polcy": "random"}}}, "models.m: unknown key 'polcy'"),
        ({"models": ["m"]}, "models must be a table"),
        ({"workers": "http://a"}, "workers must be a list"),
        ({"workers": ["a", {"url": "b", "capcity": 1}]}, r"workers\[1\]: .* did you mean 'capacity'"),
        ({"workers": [{"url": "a", "capacity": "3M"}]}, r"workers\[0\]: capacity must be an int"),
        ({"workers": [{"role": "decode"}]}, "needs a url"),
        ({"workers": ["a", "a"]}, "'a' is given twice"),
        ({"circuit_breaker": {"timeot": 1}}, "did you mean 'timeout'"),
        ({"chars_per_token": 0}, "chars_per_token must be at least"),
    ],
)
def test_a_mistake_is_named_with_its_place(config, message):
    with pytest.raises(ConfigError, match=message):
        Router.from_config(config)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b'seed = 1\npolicy = "random', "not valid TOML"),
        (b'{"policy": }', "not valid JSON: .* line 1"),
        (b'{"seed": 1, "seed": 2}', "'seed' is given twice"),
        (b"policy = '\xff'", "not UTF-8"),
        (b"seed = " + b"[" * 100_000, "nested too deeply|nested more than"),
        (b'{"seed": ' + b"[" * 1_000_000, "nested too deeply"),
        (b" " * (2**24 + 1), "larger than the limit"),
    ],
    ids=range(8),
)
def test_a_broken_file_is_named(tmp_path, content, message):
    path = tmp_path / "router.toml"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ConfigError, match=rf"router\.toml: .*({message})"):
        Router.from_config(path)


def test_a_whole_capacity_may_be_written_as_a_float():
    assert Router.from_config({"workers": [{"url": "a", "capacity": 3e6}]}).worker("a").capacity == 3_000_000
    with pytest.raises(ConfigError, match="capacity must be an int"):
        Router.from_config({"workers": [{"url": "a", "capacity": 2.5}]})


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("cache_aware", "eviction_interval_secs"),
        ("manual", "eviction_interval_secs"),
        ("kv_cost", "router_ttl_secs"),
        ("load_balanced_cache_aware", "sample_stride"),
    ],
)
def test_a_peers_option_with_nothing_to_set_is_ignored_with_a_warning(name, option):
    with pytest.warns(UserWarning, match=option) as warned:
        router = Router.from_config({"policy": {"name": name, option: 60}, "workers": ["a"]})
    assert (len(warned), pick(router)) == (1, "a")


def test_dynamos_old_name_for_a_weight_sets_the_right_one():
    spec = {"name": "kv_cost", "overlap_score_weight": 2}
    policy = Router(spec).policies.default_policy
    assert (policy.prefill_load_scale, policy.overlap_score_credit) == (2, 1)
    with pytest.raises(ConfigError, match="give only one"):
        Router(spec | {"prefill_load_scale": 3})


def test_json_that_starts_with_a_comment_is_not_taken_for_toml(tmp_path):
    (tmp_path / "router.json").write_text("// mine\n{}")
    with pytest.raises(ConfigError, match="not valid JSON"):
        Router.from_config(tmp_path / "router.json")


def test_a_seed_argument_overrides_the_files():
    def picks(own_seed, **override):
        router = Router.from_config({"policy": "random", "seed": own_seed, "workers": list("abcd")}, **override)
        return [pick(router) for _ in range(30)]

    assert picks(1) == picks(2, seed=1) != picks(2)


def test_a_gateway_launch_line_works_as_it_is():
    line = """python3 -m sglang_router.launch_router --pd-disaggregation --host 0.0.0.0 --port=30000 \\
        --prefill http://p1:8000 9001 --prefill http://p2:8000 none --decode http://d:8000 \\
        --router-prefill-policy cache_aware --decode_policy power_of_two --cache-threshold=0.5 \\
        --eviction-interval 60 --max-tree-size 1000 --selector app=a role=b --cb-failure-threshold 1"""
    with pytest.warns(UserWarning, match="--host --port --eviction-interval --selector") as warned:
        router = Router.from_args(line)
    assert [warning.filename for warning in warned] == [__file__]
    assert [(worker.role, worker.bootstrap_port) for worker in router.workers] == [
        ("prefill", 9001),
        ("prefill", None),
        ("decode", None),
    ]
    prefill = router.policies.prefill_policy
    assert (prefill.cache_threshold, prefill.max_tree_size, prefill.balance_abs_threshold) == (0.5, 1000, 64)
    assert router.policies.decode_policy.name == "power_of_two"
    router.route("hi").fail("http://d:8000")
    assert router.worker("http://d:8000").state == "circuit_open"


def test_the_line_that_also_launches_the_engines_may_have_their_flags():
    line = "python -m sglang_router.launch_server --model-path m --dp-size 4 --trust-remote-code --router-policy random"
    with pytest.warns(UserWarning, match=r"--model-path --dp-size --trust-remote-code$"):
        assert Router.from_args(line).policies.default_policy.name == "random"
    with pytest.raises(ConfigError, match="'--router-polcy'; did you mean"):
        Router.from_args(line.replace("policy", "polcy"))


@pytest.mark.filterwarnings("error")
def test_flags_keep_the_gateways_default_policy():
    router = Router.from_args(["--worker-urls", "a", "b"])
    assert (router.policies.default_policy.name, len(router.workers)) == ("cache_aware", 2)


def test_lightllms_strategy_becomes_its_two_policies():
    policies = Router.from_args(["--select_p_d_node_strategy", "cache_aware"]).policies
    assert (policies.prefill_policy.name, policies.decode_policy.name) == ("load_balanced_cache_aware", "adaptive_load")


def test_a_report_outlasts_two_missed_polls():
    clock = Clock()
    router = Router.from_args("--worker-urls a --load-monitor-interval 2", clock=clock)
    router.report_load("a", kv_usage=0.5)
    for clock.now, usage in [(5.9, 0.5), (6, None)]:
        assert router.worker("a").kv_usage == usage


@pytest.mark.parametrize("flag", ["--routing-key-override", "--sticky-sessions"])
def test_routing_key_override_makes_any_policy_sticky(flag):
    router = Router.from_args(f"--policy round_robin {flag} --worker-urls a b c")
    assert [pick(router) for _ in range(3)] == list("abc")
    assert len({pick(router, routing_key="key") for _ in range(9)}) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--cache-treshold 0.5", "'--cache-treshold'; did you mean '--cache-threshold'"),
        ("--worker-urls a -policy random", "'-policy'; did you mean '--policy'"),
        ("--policy round_robbin", "did you mean 'round_robin'"),
        ("--policy", "takes one value"),
        ("--pd-disaggregation yes", "takes no value"),
        ("--cache-threshold high", "must be a number"),
        ("--cache-threshold -1", "cache_threshold must be at least 0"),
        ("--decode a 9000", "takes a URL"),
        ("http://a --policy random", "is not a flag"),
        ("--policy 'random", "cannot be split"),
    ],
)
def test_a_bad_flag_is_named(line, message):
    with pytest.raises(ConfigError, match=message):
        Router.from_args(line)
