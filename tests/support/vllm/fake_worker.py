"""A worker whose KV is a digest of all that the real KV would depend on, and which checks every page that it reads.

Like vLLM's workers, it learns a request's blocks only from the scheduler's output, and its tables are append-only.
"""

from collections import Counter, deque
from dataclasses import dataclass

import numpy as np
from vllm.v1.outputs import DraftTokenIds

from tests.support.vllm.schedulers import model_output

VOCABULARY = 50
REJECTED_DRAFT = -1


class WrongPage(AssertionError):
    pass


def greedy(request, count):
    """The request's tokens with `count` more, and the digest of the prefix at each position."""
    content = {}
    for media in request.mm_features:
        start = media.mm_position.offset
        content |= {start + place: (media.identifier, place) for place in range(media.mm_position.length)}
    if request.prompt_embeds is not None:
        content |= dict(enumerate(map(tuple, request.prompt_embeds.tolist())))
    adapter = request.lora_request and (request.lora_request.lora_name, request.lora_request.lora_path)
    tokens, digests, digest = request.all_token_ids[:], [], hash((adapter, request.cache_salt))
    for position in range(len(tokens) + count):
        if position == len(tokens):
            tokens.append(digest % VOCABULARY)
        digest = hash((digest, tokens[position], content.get(position)))
        digests.append(digest)
    return tokens, np.array(digests)


@dataclass
class Sequence:
    table: list
    computed: int
    known: int
    tokens: list
    digests: np.ndarray


class FakeEngine:
    """Runs a scheduler with `in_flight` steps scheduled before the first of them reports back."""

    def __init__(self, scheduler, in_flight=1):
        self.scheduler, self.in_flight = scheduler, in_flight
        self.memory = np.zeros((scheduler.cache_config.num_gpu_blocks, scheduler.block_size), np.int64)
        self.sequences, self.unreported = {}, deque()
        self.first_hits, self.seen = {}, Counter()

    def step(self):
        output = self.scheduler.schedule()
        self.unreported.append((output, self._execute(output)))
        self.seen["preemptions"] += len(output.preempted_req_ids or ())
        while self.unreported and (len(self.unreported) >= self.in_flight or not output.num_scheduled_tokens):
            self._report(*self.unreported.popleft())

    def drain(self, most_steps=3000):
        for _ in range(most_steps):
            if not self.scheduler.has_unfinished_requests() and not self.unreported:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def _report(self, output, sampled):
        self.scheduler.update_from_output(output, model_output(sampled))
        if (count := self.scheduler.num_spec_tokens) and not self.scheduler.scheduler_config.async_scheduling:
            self.scheduler.update_draft_token_ids(DraftTokenIds(list(sampled), [[0] * count for _ in sampled]))

    def _execute(self, output):
        for new in output.scheduled_new_reqs:
            self._start(new.req_id, new.block_ids, new.num_computed_tokens)
        cached = output.scheduled_cached_reqs
        for name, blocks, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            if name in getattr(cached, "resumed_req_ids", ()):
                self._start(name, blocks, computed)
            elif blocks is not None:
                self.sequences[name].table += blocks[0]
        # As in one layer of a model, the whole batch writes before any of it reads.
        drafts = output.scheduled_spec_decode_tokens
        steps = output.num_scheduled_tokens.items()
        sampled = {name: self._write(self.sequences[name], count, len(drafts.get(name, ()))) for name, count in steps}
        for name in sampled:
            sequence = self.sequences[name]
            found = self.memory[sequence.table].ravel()[: sequence.computed]
            if len(wrong := np.flatnonzero(found != sequence.digests[: sequence.computed])):
                raise WrongPage(f"request {name} read another's KV at token {wrong[0]}")
        return sampled

    def _start(self, name, blocks, computed):
        request = self.scheduler.requests[name]
        tokens, digests = greedy(request, request.max_tokens + 4 * (1 + self.scheduler.num_spec_tokens))
        self.sequences[name] = Sequence(list(blocks[0]), computed, request.num_tokens, tokens, digests)
        self.first_hits.setdefault(name, computed)

    def _write(self, sequence, count, drafts):
        """Returns the sampled tokens. The digest decides how many drafts are right."""
        start, size = sequence.computed, self.scheduler.block_size
        accepted = sequence.digests[start] % (drafts + 1)
        sequence.computed += count - drafts + accepted
        written = sequence.digests[start : start + count].copy()
        written[sequence.computed - start :] = REJECTED_DRAFT
        places = np.arange(start, start + count)
        assert 0 not in sequence.table, "the null block was given to a request"
        self.memory[np.array(sequence.table)[places // size], places % size] = written
        self.seen["rejected drafts"] += drafts - accepted
        if sequence.computed < sequence.known:
            return []
        return sequence.tokens[sequence.computed - accepted : sequence.computed + 1]
