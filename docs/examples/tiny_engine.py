"""A small inference engine whose keys and values live in a paged pool that `CacheManager` manages.

`make engine` runs it. radixlib decides which page holds what; every tensor is the engine's own.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from radixlib import CacheManager, CapacityError, Lease

MODEL = "distilbert/distilgpt2"


def paged_attention(layer, query, key, value, attention_mask, *, pool, rows, scaling, **unused):
    """Write the new tokens' keys and values to the last of `rows`, then attend over all of `rows`."""
    count = query.shape[2]
    context = []
    for store, new in zip(pool[layer.layer_idx], (key, value), strict=True):
        store[rows[-count:]] = new[0].transpose(0, 1)
        context.append(store.index_select(0, rows).transpose(0, 1)[None])
    output = scaled_dot_product_attention(query, *context, causal_lower_right(count, len(rows)), scale=scaling)
    return output.transpose(1, 2), None


def load_model() -> PreTrainedModel:
    AttentionInterface.register("radixlib_paged", paged_attention)
    return AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="radixlib_paged")


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    output: list[int] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)
    cached: int = 0  # prompt tokens that were found in the cache
    computed: int = 0  # tokens that have their keys and values in the pool


class Engine:
    """Greedy decoding with chunked prefill. The running requests take turns, one forward pass each."""

    def __init__(self, model: PreTrainedModel, *, capacity: int, page_size: int = 16, chunk: int = 256, **options):
        self.model = model
        self.page_size = page_size
        self.chunk = chunk
        # Each pass reads its slots anew, so a commit may swap in the pages that another request committed first.
        self.manager = CacheManager(capacity=capacity, page_size=page_size, stable_slots=False, **options)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Lease] = {}
        config = model.config
        # Indexed by layer, key or value, row and head. Slot s is the `page_size` rows from s * page_size.
        self.pool = torch.zeros(config.n_layer, 2, capacity, config.n_head, config.n_embd // config.n_head)

    def run(self, requests: Iterable[Request] = ()) -> None:
        self.waiting.extend(requests)
        while self.waiting or self.running:
            self.step()

    def step(self) -> None:
        self.admit()
        for request, lease in list(self.running.items()):
            self.advance(request, lease)
            if len(request.output) >= request.max_new_tokens:
                self.running.pop(request).release()

    def admit(self) -> None:
        """Start the waiting requests that fit with all of their output, so that none has to be preempted."""
        while self.waiting:
            request = self.waiting[0]
            try:
                lease = self.manager.acquire(request.prompt, headroom=request.max_new_tokens)
            except CapacityError:
                if self.running:
                    return  # Nothing was evicted. Ask again when a request has ended.
                self.waiting.popleft()
                raise
            lease.reserve(request.max_new_tokens)
            request.cached = request.computed = lease.cached_len
            self.running[self.waiting.popleft()] = lease

    @torch.inference_mode()
    def advance(self, request: Request, lease: Lease) -> None:
        """Compute the next chunk of the prompt, or the token that was sampled last."""
        tokens = request.prompt + request.output
        start, end = request.computed, min(request.computed + self.chunk, len(tokens))
        pages = torch.from_numpy(lease.slots).long()
        rows = (pages[:, None] * self.page_size + torch.arange(self.page_size)).flatten()[:end]
        logits = self.model(
            input_ids=torch.tensor([tokens[start:end]]),
            position_ids=torch.arange(start, end)[None],
            use_cache=False,
            logits_to_keep=1,
            pool=self.pool,
            rows=rows,
        ).logits[0, -1]
        lease.commit(end)
        request.computed = end
        if end == len(tokens):
            request.logits.append(logits)
            request.output.append(int(logits.argmax()))
            lease.extend(request.output[-1:])


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    engine = Engine(load_model(), capacity=2048)
    notes = (
        "The lighthouse stands on a rock two miles off the coast. Its keeper is called Martha. She lights the lamp at "
        "dusk, winds the clock at midnight and writes the weather in a red book at dawn. A boat brings her bread, oil "
        "and letters on the first Monday of each month.\n"
    )
    for opening in ("The keeper of the lighthouse is called", "Each month a boat brings", "At dawn she writes"):
        request = Request(tokenizer.encode(notes + opening), max_new_tokens=8)
        engine.run([request])
        print(
            f"{request.cached:2} of {len(request.prompt)} tokens cached: {opening}{tokenizer.decode(request.output)!r}"
        )


if __name__ == "__main__":
    main()
