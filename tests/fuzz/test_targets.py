import pytest

from tests.fuzz.targets import all_targets

TARGETS = all_targets()


@pytest.mark.parametrize("name", TARGETS)
def test_the_first_corpus_finds_no_fault(name):
    """This needs no fuzzer, and keeps the targets in step with the library."""
    for seed in TARGETS[name].seeds:
        TARGETS[name].run(seed)
