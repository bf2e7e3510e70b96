import copy
import pickle

import numpy as np
import pytest

from radixlib import EventIndex, PrefixIndex, RadixError
from radixlib._core.memory import fail_allocation
from tests.support.routing.fleets import tokens


def test_every_holder_is_reported_and_a_shared_prefix_counts_once():
    index = PrefixIndex()
    index.insert([1, 2, 3, 4], "a")
    index.insert(np.array([1, 2, 5]), ("b", 0))
    assert index.match((1, 2, 3, 9)) == {"a": 3, ("b", 0): 2}
    assert index.match([7]) == index.match([]) == {}
    assert index.size == 5


def test_text_is_matched_in_whole_characters():
    index = PrefixIndex()
    index.insert("你好世界", "a")
    assert index.match("你好世间") == {"a": 3}
    assert index.size == 4


@pytest.mark.parametrize("block_size", [1, 4])
def test_text_and_tokens_never_match(block_size):
    index = PrefixIndex(block_size=block_size)
    index.insert("abcdefgh", "text")
    index.insert(list(b"abcdefgh"), "tokens")
    assert index.match("abcdefgh") == {"text": 8}
    assert index.match(list(b"abcdefgh")) == {"tokens": 8}
    assert index.match(list(b"abcdefgh"), "text") == {}


@pytest.mark.parametrize("block_size", [1, 5, 64, 3000])
@pytest.mark.parametrize("stem", ["ascii", "café!", "ab你好c", "a\ud800bcd"])
@pytest.mark.parametrize("ending", ["é", "你", "\udfff", "😀"])
def test_a_prefix_matches_however_python_stores_the_longer_text(block_size, stem, ending):
    index = PrefixIndex(block_size=block_size)
    text = ("x" * 2 * block_size + stem * block_size)[: 6 * block_size]
    index.insert(text, "a")
    assert index.match(text + ending) == {"a": len(text)}
    assert index.match(text[:-1] + "\u0178" + ending) == {"a": len(text) - block_size}


def test_blocks_are_exact_at_first_and_whole_after_that():
    index = PrefixIndex(block_size=16)
    index.insert(tokens(1, 70), "a")
    lengths = [index.match(tokens(1, length) + [0] * 30)["a"] for length in (3, 16, 31, 32, 70)]
    assert lengths == [3, 16, 16, 32, 64]
    assert index.size == 64


@pytest.mark.parametrize(("stored", "asked"), [(("ab", "c"), ("a", "bc")), (1, "1"), ("a", b"a"), (None, ())])
def test_namespaces_never_share_data(stored, asked):
    index = PrefixIndex()
    index.insert([1, 2], "a", stored)
    assert index.match([1, 2], asked) == {}
    assert index.match([1, 2], stored) == {"a": 2}


def test_the_size_limit_counts_all_workers_together():
    index = PrefixIndex(max_size=1000)
    for worker in range(50):
        index.insert(tokens(worker, 100), worker)
        assert index.size <= 1000
    assert [worker for worker in range(50) if index.match(tokens(worker, 100))] == list(range(40, 50))


def test_a_prompt_loses_its_tail_first():
    index = PrefixIndex(max_size=4 * 16, block_size=16)
    index.insert(tokens(1, 6 * 16), "a")
    assert index.match(tokens(1, 6 * 16)) == {"a": 4 * 16}


def test_the_node_count_levels_off():
    index = PrefixIndex()
    index.insert(tokens(1, 500), "resident")
    for cut in range(1, 500):
        index.insert([*tokens(1, cut), 0], "visitor")
        index.remove_worker("visitor")
    assert (index.node_count, index.size) == (1, 500)


def test_a_conversation_stays_one_node():
    index = PrefixIndex()
    for turn in range(1, 200):
        index.insert(tokens(1, 10 * turn), "a")
    assert index.node_count == 1


def test_a_deep_chain_needs_no_recursion():
    index, prompt = PrefixIndex(), np.arange(3000)
    for length in range(3000, 0, -1):
        index.insert(prompt[:length], "a")
    assert (index.node_count, index.match(prompt)) == (3000, {"a": 3000})
    index.remove_worker("a")
    assert index.size == 0


def test_the_number_of_workers_is_limited_and_empty_ones_do_not_count():
    index = PrefixIndex(max_size=65_536)
    for worker in range(65_536):
        index.insert([worker], worker)
    with pytest.raises(ValueError, match="limit of 65,536 workers"):
        index.insert([1], "one more")
    index.insert([100_000], 7)  # pushes out all that worker 0 had
    index.insert([1], "one more")
    assert index.match([1]) == {1: 1, "one more": 1}


@pytest.mark.parametrize(
    ("arguments", "error"),
    [(([-1], "b"), ValueError), (([1.5], "b"), TypeError), ((b"ab", "b"), TypeError), (([1], []), TypeError)],
)
def test_bad_input_changes_nothing(arguments, error):
    index = PrefixIndex()
    index.insert([1, 2], "a")
    with pytest.raises(error):
        index.insert(*arguments)
    assert (index.size, index.match([1, 2])) == (2, {"a": 2})


@pytest.mark.parametrize("options", [{"max_size": -1}, {"block_size": 0}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PrefixIndex(**options)


def test_an_unhashable_worker_is_named():
    sent, held = PrefixIndex(), EventIndex()
    for call in (lambda w: sent.insert("a", w), lambda w: held.apply(w, []), sent.remove_worker, held.remove_worker):
        with pytest.raises(TypeError, match=r"worker must be hashable, not \[7\]"):
            call([7])


def test_a_failed_allocation_leaves_the_index_whole():
    index, failures = PrefixIndex(block_size=2), 0
    for worker in range(40):
        prompt = tokens(1, 2 + 2 * worker) + tokens(worker + 2, 4 * worker)
        before = index.size, index.match(prompt)
        for countdown in range(100):
            fail_allocation(countdown)
            try:
                index.insert(prompt, worker)
                break
            except MemoryError:
                failures += 1
            finally:
                fail_allocation(-1)
            assert (index.size, index.match(prompt)) == before
            index.check()
        assert index.match(prompt)[worker] == len(prompt)
    assert failures > 40


def test_a_worker_whose_hash_re_enters_is_refused():
    class Meddler:
        def __hash__(self):
            return index.size

    index = PrefixIndex()
    with pytest.raises(RadixError, match="re-entered"):
        index.insert([1], Meddler())
    assert index.size == 0


def test_misuse_of_the_object_is_refused():
    with pytest.raises(RadixError, match="not initialised"):
        PrefixIndex.__new__(PrefixIndex).match([1])
    with pytest.raises(RadixError, match="already initialised"):
        PrefixIndex().__init__()
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(PrefixIndex())
