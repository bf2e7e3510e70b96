"""The scheduler's calls for one request at a time, on SGLang's own pools. They also run on torch's `meta` device."""

import time
from types import SimpleNamespace

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import checkpoint_kv_cache, evict_from_tree_cache, release_kv_cache
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.registry import TreeCacheBuildContext, create_tree_cache
from sglang.srt.runtime_context import get_memory

from tests.support.sglang.engine import publish, sampling
from tests.support.sglang.models import DENSE


def build_context(flags, capacity=1024, page_size=1, device="cpu", **params):
    """What the scheduler gives a cache's factory."""
    arguments = publish(flags)
    kv = MHATokenToKVPool(capacity, page_size, torch.float32, 1, 1, 1, "cpu", False)
    if page_size == 1:
        allocator = TokenToKVPoolAllocator(capacity, torch.float32, device, kv, False)
    else:
        allocator = PagedTokenToKVPoolAllocator(capacity, page_size, torch.float32, device, kv, False)
    rows = ReqToTokenPool(2, DENSE.config["max_position_embeddings"], device, False)
    disabled, policy = get_memory().disable_radix_cache, get_memory().radix_eviction_policy
    return TreeCacheBuildContext(
        server_args=arguments,
        params=CacheInitParams(disabled, rows, allocator, page_size, eviction_policy=policy, **params),
        is_hybrid_swa=False,
        is_hybrid_ssm=False,
        enable_hierarchical_cache=False,
        disable_radix_cache=disabled,
        tp_worker=SimpleNamespace(tokenizer=None),
        model_config=SimpleNamespace(hf_config=SimpleNamespace(), is_encoder_decoder=False),
        tp_size=1,
        tp_rank=0,
        tp_group=None,
    )


class Caller:
    """`spent` is the time in the calls that reach the cache, by `clock`. Allocating and filling rows is left out."""

    def __init__(self, flags, capacity, page_size, device="cpu", clock=time.perf_counter_ns, **params):
        self.cache = create_tree_cache(build_context(flags, capacity, page_size, device, **params))
        self.rows, self.allocator = self.cache.req_to_token_pool, self.cache.token_to_kv_pool_allocator
        self.clock, self.spent = clock, 0

    def serve(self, prompt, answer_len, *, step_by_step=False):
        """Returns the cached tokens. Unless `step_by_step`, the whole answer's room is taken at once."""
        cache, clock, page_size = self.cache, self.clock, self.cache.page_size
        req = Req("request", "", prompt, sampling(answer_len))
        req.refresh_fill_ids()

        started = clock()
        req.init_next_round_input(cache)
        cache.unlock(cache.lock(req.last_node))  # the trial of admission
        req.lock = cache.lock(req.last_node)
        hit, req.extend_end = req.prefix_len, len(prompt)
        prefix = cache.prefix_device_indices(req) if hit else None
        evict_from_tree_cache(cache, len(prompt) - hit + page_size)
        self.spent += clock() - started

        self.rows.alloc([req])
        if hit:
            self.rows.write((req.kv.req_pool_idx, slice(hit)), prefix)
        room = self._allocate(req, hit, len(prompt))
        req.kv.set_row_len(len(prompt))

        end = len(prompt) + answer_len - 1
        started = clock()
        cache.maybe_hand_to_session(req)
        checkpoint_kv_cache(req, cache)
        self.spent += clock() - started

        while room < end:
            tokens = 1 if step_by_step else end - room
            started = clock()
            evict_from_tree_cache(cache, tokens + page_size - 1)
            self.spent += clock() - started
            room = self._allocate(req, room, room + tokens)
        req.output_ids.extend([0] * answer_len)
        req.kv.set_row_len(end)
        req.finished_reason = FINISH_LENGTH(answer_len)

        started = clock()
        release_kv_cache(req, cache, checkpoint=True)
        self.spent += clock() - started
        return hit

    def _allocate(self, req, start, end):
        end += -end % self.cache.page_size
        self.rows.write((req.kv.req_pool_idx, slice(start, end)), self.allocator.alloc(end - start))
        return end
