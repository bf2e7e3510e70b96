"""What the advisor and the order of work rely on in vLLM, tried out at start-up in the place of a list of releases."""

import inspect
import pkgutil
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import vllm
from vllm.v1.core import sched

from radixlib import ConfigError
from radixlib.integrations._advice import Advice
from radixlib.integrations.vllm._options import USE_STOCK

# vLLM picks one of its special schedulers only if no class is named, so ours would silently take its place. The models
# for these are refused, by us or by vLLM.
_KNOWN_SCHEDULERS = {"scheduler", "async_scheduler", "diffusion_scheduler", "prefix_lm_scheduler"}
_BLOCK = 4


def check_release() -> None:
    try:
        problem = next(_problems(), None)
    except Exception as error:
        problem = f"{type(error).__name__}: {' '.join(str(error).split())}"
    if problem is not None:
        raise ConfigError(f"radixlib does not fit vLLM {vllm.__version__} ({problem}); upgrade it, or {USE_STOCK}")


def _problems() -> Iterator[str]:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.scheduler import Scheduler

    from radixlib.integrations.vllm._order import _WaitingQueue

    for module in pkgutil.iter_modules(sched.__path__):
        if module.name.endswith("scheduler") and module.name not in _KNOWN_SCHEDULERS:
            yield f"it has a {module.name} that radixlib would replace"
    for owner, method, argument in [
        (KVCacheManager, "allocate_slots", "num_new_computed_tokens"),
        (KVCacheManager, "free", "request"),
        (KVCacheManager, "pop_blocks_for_free", "request"),
        (Scheduler, "_free_request", "request"),
        (Scheduler, "_mamba_block_aligned_split", "num_new_tokens"),
    ]:
        if argument not in inspect.signature(getattr(owner, method)).parameters:
            yield f"{method} takes no {argument}"
    for method in sorted(_WaitingQueue.__abstractmethods__):
        yield f"its queues need {method}"
    yield from _eviction_problems()


def _eviction_problems() -> Iterator[str]:
    """On a scratch pool, cache and free two prompts. The one that LRU would keep is to go, and lose its hashes."""
    from vllm.v1.core.block_pool import BlockPool

    from radixlib.integrations.vllm._requests import logger
    from radixlib.integrations.vllm._victims import Victims

    pool = BlockPool(num_gpu_blocks=5, enable_caching=True, hash_block_size=_BLOCK)
    victims = Victims(pool, [_BLOCK], "mru", Advice("its self-check", logger))
    prompts = [[bytes([number]) * 32 for number in numbers] for numbers in ((1, 2), (3, 4))]
    for hashes in prompts:
        blocks = pool.get_new_blocks(len(hashes))
        request: Any = SimpleNamespace(block_hashes=hashes)
        pool.cache_full_blocks(request, blocks, 0, len(hashes), _BLOCK, 0)
        victims.ranking.add(hashes, victims.ranking.match(hashes, count=True), 0)
        pool.free_blocks(blocks[::-1])
    taken = pool.get_new_blocks(2)
    is_cached = [bool(pool.get_cached_block(block_hash, [0])) for hashes in prompts for block_hash in hashes]
    if is_cached != [True, True, False, False] or any(block.block_hash for block in taken):
        yield "its pool did not evict the blocks that were named"
    if not pool.get_num_free_blocks() == len(pool.free_block_queue.get_all_free_blocks()) == 2:
        yield "its pool lost count of the free blocks"
