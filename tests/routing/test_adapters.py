"""LoRA adapters."""

import pytest

from tests.support.routing.fleets import (
    POLICIES,
    fleet,
    matches,
    pick,
    tokens,
    warm,
)


class TestAdapters:
    @pytest.mark.parametrize("policy", POLICIES)
    def test_those_that_have_it_are_preferred_until_waiting_costs_more_than_loading(self, policy):
        router = fleet(policy, "abcd")
        for url in "bc":
            router.set_adapters(url, ["sql", url])
        assert {pick(router, tokens(number, 100), adapter="sql") for number in range(40)} <= set("bc")
        held = [router.route(tokens(50, 4000), worker="b")]
        assert [row.worker.url for row in router.explain([], adapter="b")] == ["b"]
        held.append(router.route(tokens(51, 2000), worker="b"))
        assert len(router.explain([], adapter="b")) == 4

    def test_a_long_cached_history_is_worth_loading_it_again(self):
        router = fleet()
        warm(router, "a", tokens(1, 20_000), adapter="sql")
        router.set_adapters("a", [])
        router.set_adapters("b", ["sql"])
        assert router.route(tokens(1, 20_000), adapter="sql").worker.url == "a"

    def test_a_worker_is_taken_to_load_what_it_is_sent(self):
        router = fleet()
        refused = router.route([], adapter="sql")
        refused.busy()
        first = router.route([], adapter="sql", worker="b")
        assert (first.expected_delay, router.worker("b").adapters) == (0.5, frozenset())
        assert {pick(router, tokens(number, 100), adapter="sql") for number in range(9)} == {"b"}
        assert len(router.explain([], adapter="sql", exclude=["b"])) == 1  # the refusal loaded nothing
        router.set_adapters("b", [])
        assert len(router.explain([], adapter="sql")) == 2

    def test_adapters_share_no_prefix_unless_a_namespace_says_so(self):
        router = fleet(urls="a")
        pick(router, tokens(1, 640), adapter="sql")
        assert matches(router, tokens(1, 640)) == matches(router, tokens(1, 640), adapter="law") == {}
        assert matches(router, tokens(1, 640), adapter="law", namespace="sql") == {"a": 640}
