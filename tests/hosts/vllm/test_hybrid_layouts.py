"""The advisor under vLLM's real scheduler, for models with window, chunked and recurrent layers."""

from collections import Counter

import pytest
from vllm.distributed.kv_events import BlockRemoved
from vllm.v1.request import RequestStatus

from radixlib.integrations.vllm._ranking import Ranking
from radixlib.integrations.vllm._victims import Victims
from tests.support.vllm import connector
from tests.support.vllm.fake_worker import WrongPage
from tests.support.vllm.schedulers import FULL, STATE, Group
from tests.support.vllm.traffic import SETUPS, ask, assert_nothing_is_held, both_schedulers, logged, play, send, start

WINDOW = Group("window", 8)
LAYOUTS = {
    "window": (WINDOW, FULL),
    "only windows": (WINDOW,),
    "chunked": (Group("chunked", 16), FULL),
    "recurrent": (STATE, STATE, FULL),
    "only recurrent": (STATE,),
    "all kinds": (FULL, WINDOW, STATE),
    "unequal blocks": (Group("full", blocks=2), WINDOW),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
main_layouts = pytest.mark.parametrize("layout", [LAYOUTS["window"], LAYOUTS["recurrent"]], ids=["window", "recurrent"])


def crowded(layout, blocks):
    """With states alone, a prompt takes a block or two."""
    return blocks // 3 if layout == (STATE,) else blocks


@each_layout
@both_schedulers
@pytest.mark.parametrize("setup", ["plain", "priority", "drafts"])
def test_every_page_and_state_that_is_read_is_the_requests_own(layout, is_async, setup):
    engine = start("advisor", is_async, layout=layout, blocks=crowded(layout, 60), **SETUPS[setup])
    play(engine, seed=f"{layout}{setup}{is_async}", count=120)
    assert_nothing_is_held(engine)
    assert sum(engine.first_hits.values()) > 100
    assert engine.scheduler.advisor.ranking.tree.stats().evicted_tokens > 0


@main_layouts
def test_the_worker_notices_a_block_that_keeps_its_hash(layout):
    engine = start("advisor", layout=layout, blocks=60)
    pool = engine.scheduler.kv_cache_manager.block_pool
    pool._maybe_evict_cached_block = lambda block: block.reset_hash()
    with pytest.raises(WrongPage):
        play(engine, seed=1)


@pytest.mark.parametrize("layout", [(FULL,), LAYOUTS["window"]], ids=["full", "window"])
@both_schedulers
def test_kv_may_come_from_a_connector(layout, is_async):
    engine = start("advisor", is_async, layout=layout, blocks=80, parts={"kv_transfer_config": connector.CONFIG})
    play(engine, seed=2)
    assert ask(engine, range(900, 930), sampling=connector.remote()) == 29
    assert ask(engine, range(900, 930)) == 28
    assert_nothing_is_held(engine)


@each_layout
@pytest.mark.parametrize("retention", [0, None])
def test_hits_are_the_stock_caches_while_nothing_is_evicted(layout, retention):
    options = {"layout": layout, "retention": retention, "order": "fcfs", "blocks": 8000}
    ours, stock = start("advisor", **options), start(None, **options)
    for engine in (ours, stock):
        play(engine, seed=3, count=60)
    assert ours.first_hits == stock.first_hits


@each_layout
def test_the_policy_chooses_which_prefix_goes_in_all_groups(layout):
    """The checkpoints of the older prompt are freed first, and some while it still runs."""
    engine = start("advisor", eviction="mru", layout=layout, blocks=crowded(layout, 40), max_num_batched_tokens=16)
    ask(engine, range(25), 9)
    for number in range(1, 40):
        ask(engine, range(100 * number, 100 * number + 25), 1)
    assert ask(engine, range(25), 1) == 24
    assert ask(engine, range(3000, 3025), 1) == 0


def test_periodic_checkpoints_are_kept_if_vllm_is_asked_for_them():
    engine = start("advisor", eviction="mru", layout=LAYOUTS["window"], blocks=60, retention=16)
    ask(engine, range(50), 1)
    for number in range(1, 20):
        ask(engine, range(100 * number, 100 * number + 25), 1)
    assert ask(engine, [*range(35), 0], 1) == 32


@main_layouts
def test_a_checkpoint_two_turns_old_goes_first(layout):
    engine = start("advisor", eviction="mru", layout=layout, blocks=50, max_num_batched_tokens=16)
    assert [ask(engine, range(length), 1) for length in (17, 33, 49)] == [0, 16, 32]
    for number in range(1, 9):
        ask(engine, range(100 * number, 100 * number + 17), 1)
    assert [ask(engine, [*range(length), 0], 1) for length in (48, 32, 16)] == [48, 32, 0]


@main_layouts
def test_a_checkpoint_that_several_prompts_continue_stays(layout):
    engine = start("advisor", eviction="mru", layout=layout, blocks=70, max_num_batched_tokens=16)
    for prompt in range(17), [*range(16), *range(70, 79)], range(33), range(49):
        ask(engine, prompt, 1)
    for number in range(1, 12):
        ask(engine, range(100 * number, 100 * number + 17), 1)
    assert ask(engine, [*range(16), 0], 1) == 16


@main_layouts
def test_events_tell_of_each_block_that_the_advisor_has_chosen(layout):
    engine = start("advisor", eviction="mru", layout=layout, blocks=40, events=True)
    for number in range(20):
        ask(engine, range(100 * number, 100 * number + 25), 1)
    copies = Counter()
    for event in [*engine.events, *engine.scheduler.kv_cache_manager.take_events()]:
        for block in event.block_hashes:
            copies[event.group_idx, block] += -1 if isinstance(event, BlockRemoved) else 1
    assert set(copies.values()) == {0, 1}
    assert len(+copies) == len(engine.scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block)


def test_prompts_that_are_aborted_leave_no_endless_ranking():
    engine = start("advisor", layout=LAYOUTS["only recurrent"], blocks=12, max_num_batched_tokens=8)
    for number in range(40):
        send(engine, number, range(200 * number, 200 * number + 150))
        engine.step()
        engine.scheduler.finish_requests(str(number), RequestStatus.FINISHED_ABORTED)
    assert len(engine.scheduler.advisor.ranking.tickets) <= 16 * 12


@main_layouts
@pytest.mark.parametrize(
    ("owner", "method"), [(Ranking, "match"), (Ranking, "add"), (Ranking, "evict"), (Victims, "_give_up_blocks")]
)
def test_an_advisor_that_fails_says_so_once_and_the_engine_goes_on(layout, owner, method, monkeypatch):
    records = logged(monkeypatch)
    engine = start("advisor", layout=layout, blocks=60)
    play(engine, seed=4, count=30)
    monkeypatch.setattr(owner, method, lambda *_, **__: 1 / 0)
    engine.first_hits.clear()
    play(engine, seed=5, count=60)
    assert [record.getMessage() for record in records if record.exc_info] == [
        "radixlib failed, and leaves the order of eviction to the engine from now on"
    ]
    assert sum(engine.first_hits.values()) > 0
    pool = engine.scheduler.kv_cache_manager.block_pool
    assert len(pool.free_block_queue.get_all_free_blocks()) == pool.get_num_free_blocks() == 59
