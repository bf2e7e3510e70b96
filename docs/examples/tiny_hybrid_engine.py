"""The tiny engine for hybrid models: sliding-window layers as in Gemma 3, recurrent ones as in Qwen 3.5, a host tier.

Each kind of memory is one tensor here, and `CacheManager` says which of its rows a request reads and writes.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache, PreTrainedModel

from docs.examples.tiny_engine import Request
from radixlib import CacheManager, CapacityError, HostTier, Lease


def paged_attention(layer, query, key, value, attention_mask, *, memory, scaling, sliding_window=None, **unused):
    """Write the new tokens' keys and values to the last of the layer's rows, then attend over those in its reach."""
    pool, rows = memory[layer.layer_idx]
    count = query.shape[2]
    context = []
    for store, new in zip(pool, (key, value), strict=True):
        store[rows[-count:]] = new[0].transpose(0, 1)
        context.append(store[rows].transpose(0, 1)[None])
    distance = torch.arange(len(rows) - count, len(rows))[:, None] - torch.arange(len(rows))
    visible = (distance >= 0) & (distance < (sliding_window or len(rows)))
    output = scaled_dot_product_attention(query, *context, visible, scale=scaling, enable_gqa=True)
    return output.transpose(1, 2), None


ATTENTION = "radixlib_paged_hybrid"
AttentionInterface.register(ATTENTION, paged_attention)


class HybridEngine:
    """Greedy decoding with chunked prefill. When memory runs out, the newest request gives way and starts again later.

    The model must use `ATTENTION`. Sizes are in tokens, but `state_capacity` is a number of states.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        capacity: int,
        window_capacity: int,
        state_capacity: int,
        host: HostTier | None = None,
        page_size: int = 16,
        chunk: int = 256,
        **options,
    ):
        config = model.config
        self.model, self.page_size, self.chunk = model, page_size, chunk
        self.full_layers, self.window_layers, self.recurrent_layers = (
            [layer for layer, its_type in enumerate(config.layer_types) if its_type == f"{kind}_attention"]
            for kind in ("full", "sliding", "linear")
        )

        def kv_pool(layers: list[int], tokens: int) -> torch.Tensor:
            return torch.zeros(len(layers), 2, tokens, config.num_key_value_heads, config.head_dim)

        self.kv = kv_pool(self.full_layers, capacity)
        self.host_kv = kv_pool(self.full_layers, host.capacity if host else 0)
        self.window_kv = kv_pool(self.window_layers, window_capacity)
        if self.window_layers:
            options |= {"window": config.sliding_window, "window_capacity": window_capacity}
        if self.recurrent_layers:
            options |= {"recurrent": True, "state_capacity": state_capacity}
            heads, key, value = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
            channels = 2 * config.linear_num_key_heads * key + heads * value
            each = state_capacity, len(self.recurrent_layers), 1
            self.convolutions = torch.zeros(*each, channels, config.linear_conv_kernel_dim)
            self.states = torch.zeros(*each, heads, key, value)
        self.manager = CacheManager(capacity, page_size, host=host, **options)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Lease] = {}
        self.loaded_tokens = self.preemptions = 0

    def run(self, requests: Iterable[Request]) -> None:
        self.waiting.extend(requests)
        while self.waiting or self.running:
            self.admit()
            for request in list(self.running):
                if self.make_room(request):
                    self.advance(request, self.running[request])
                if len(request.output) >= request.max_new_tokens:
                    self.running.pop(request).release()
            self.copy_pages()

    def admit(self) -> None:
        while self.waiting:
            request = self.waiting[0]
            tokens = request.prompt + request.output
            try:
                while self.after_copies(self.manager.load_back, tokens):
                    self.copy_pages()
                lease = self.after_copies(self.manager.acquire, tokens, allocate=self.chunk)
            except CapacityError:
                if self.running:
                    return
                raise
            request.cached = request.computed = lease.cached_len
            self.running[self.waiting.popleft()] = lease

    def make_room(self, request: Request) -> bool:
        """Get slots for the token that was sampled last, or for the next chunk. False if the request gave way."""
        while lease := self.running.get(request):
            try:
                if lease.committed == lease.length:
                    self.after_copies(lease.extend, request.output[-1:])
                else:
                    self.after_copies(lease.reserve, max(0, self.end_of_pass(lease) - lease.room))
                return True
            except CapacityError:
                if len(self.running) == 1:
                    raise
            newest, its_lease = self.running.popitem()
            its_lease.release(finished=False)
            self.waiting.appendleft(newest)
            self.preemptions += 1
        return False

    def end_of_pass(self, lease: Lease) -> int:
        """A state exists only where a pass ends, so end one where the prompt branches and at its last whole page."""
        stops = [lease.length, (lease.committed // self.chunk + 1) * self.chunk]
        if self.recurrent_layers:
            stops += [lease.branch_len, lease.length - lease.length % self.page_size]
        return min(stop for stop in stops if stop > lease.committed)

    @torch.inference_mode()
    def advance(self, request: Request, lease: Lease) -> None:
        tokens, start, end = request.prompt + request.output, lease.committed, self.end_of_pass(lease)
        rows, window_rows = self.rows(lease.slots), self.rows(lease.window_slots)
        window_start = len(rows) - len(window_rows)  # the window slots belong to the last pages
        memory = {layer: (pool, rows[:end]) for layer, pool in zip(self.full_layers, self.kv, strict=True)}
        for layer, pool in zip(self.window_layers, self.window_kv, strict=True):
            memory[layer] = pool, window_rows[: end - window_start]
        states = self.load_state(lease) if self.recurrent_layers else None
        logits = self.model(
            input_ids=torch.tensor([tokens[start:end]]),
            position_ids=torch.arange(start, end)[None],
            cache=states,
            use_cache=False,
            logits_to_keep=1,
            memory=memory,
        ).logits[0, -1]
        if self.recurrent_layers:
            self.save_state(lease, states)
            if end % self.page_size == 0:
                with contextlib.suppress(CapacityError):  # no state slot is available, so go without the checkpoint
                    lease.commit(end, checkpoint=True)
        lease.commit(end)
        request.computed = end
        if end == len(tokens):
            request.logits.append(logits)
            request.output.append(int(logits.argmax()))

    def load_state(self, lease: Lease) -> DynamicCache:
        """A copy of the state that the next pass starts from. It is empty for the first token of a prompt."""
        states = DynamicCache(config=self.model.config)
        if lease.committed:
            slot = lease.state if lease.source_state is None else lease.source_state
            for number, layer in enumerate(self.recurrent_layers):
                states.update_conv_state(self.convolutions[slot, number], layer)
                states.update_recurrent_state(self.states[slot, number], layer)
        return states

    def save_state(self, lease: Lease, states: DynamicCache) -> None:
        for number, layer in enumerate(self.recurrent_layers):
            self.convolutions[lease.state, number] = states.layers[layer].conv_states[0]
            self.states[lease.state, number] = states.layers[layer].recurrent_states[0]

    def rows(self, slots) -> torch.Tensor:
        """Slot s is the `page_size` rows from s * page_size."""
        return (torch.from_numpy(slots).long()[:, None] * self.page_size + torch.arange(self.page_size)).flatten()

    def copy_pages(self) -> bool:
        """Make the copies between the tiers that the manager asks for. False if there were none."""
        transfers = self.manager.take_transfers()
        for transfer in transfers:
            source, target = (self.kv, self.host_kv) if transfer.to_host else (self.host_kv, self.kv)
            target[:, :, self.rows(transfer.target)] = source[:, :, self.rows(transfer.source)]
            self.loaded_tokens += 0 if transfer.to_host else len(transfer.target) * self.page_size
            transfer.complete()
        return bool(transfers)

    def after_copies(self, call: Callable, *arguments, **options):
        """Pages that are being copied cannot be evicted, so a refused call may succeed once they have been."""
        while True:
            try:
                return call(*arguments, **options)
            except CapacityError:
                if not self.copy_pages():
                    raise
