import random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from tests.support.cache.comparison import Comparison
from tests.support.cache.effort import EFFORT, seeds
from tests.support.cache.kinds import KINDS, POLICIES


class CacheMachine(RuleBasedStateMachine):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    @initialize(rng=st.randoms(use_true_random=False), policy=st.sampled_from(list(POLICIES)))
    def start(self, rng, policy):
        self.comparison = Comparison(rng, self.kind, policy)

    @rule(step=st.sampled_from([*Comparison.STEPS, "reset"]))
    def call(self, step):
        getattr(self.comparison, step)()

    @invariant()
    def agrees_with_the_model(self):
        self.comparison.verify()


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_state_machine(kind):
    effort = settings(max_examples=6 * EFFORT, stateful_step_count=40, derandomize=EFFORT == 1)
    run_state_machine_as_test(lambda: CacheMachine(kind), settings=effort)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_long_walk(kind, policy):
    """Deeper trees than the state machine reaches, for each pair of kind and policy."""
    for seed in seeds(6 if str(kind) == "plain" else 1, kind, policy):
        Comparison(random.Random(seed), kind, policy).run(150)
