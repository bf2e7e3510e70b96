"""A worker whose KV is a digest of all that the real KV would depend on, and which checks every page that it reads.

Like vLLM's workers, it learns a request's blocks only from the scheduler's output, and its tables are append-only.
"""

from collections import Counter, deque
from dataclasses import dataclass

import numpy as np
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput

from tests.support.vllm.schedulers import FULL, model_output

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
    tables: list  # one for each KV group
    computed: int
    known: int
    tokens: list
    digests: np.ndarray


class FakeEngine:
    """Runs a scheduler with `in_flight` steps scheduled before the first of them reports back."""

    def __init__(self, scheduler, in_flight=1, layout=(FULL,)):
        self.scheduler, self.in_flight, self.layout = scheduler, in_flight, layout
        self.sizes = [scheduler.cache_config.block_size * group.blocks for group in layout]
        # All groups draw on one pool. A state is the first cell of its block.
        self.memory = np.zeros((scheduler.cache_config.num_gpu_blocks, max(self.sizes)), np.int64)
        self.sequences, self.unreported = {}, deque()
        self.first_hits, self.seen = {}, Counter()
        self.requests = set()  # all that the scheduler has had

    def step(self):
        self.requests.update(self.scheduler.requests.values())
        output = self.scheduler.schedule()
        self.last_step = output.num_scheduled_tokens
        self.unreported.append((output, self._execute(output), self._receive()))
        self.seen["preemptions"] += len(output.preempted_req_ids or ())
        while self.unreported and (len(self.unreported) >= self.in_flight or not output.num_scheduled_tokens):
            self._report(*self.unreported.popleft())

    def drain(self, most_steps=3000):
        for _ in range(most_steps):
            if not self.scheduler.has_unfinished_requests() and not self.unreported:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def _receive(self):
        """Fills the blocks that a `RemotePrefill` connector waits for, unless it is `paused`."""
        connector, received = self.scheduler.connector, set()
        while connector is not None and connector.loads and not connector.paused:
            request, tables, start, end = connector.loads.pop()
            digests = greedy(request, 0)[1]
            for number, table in enumerate(tables):
                self._store(number, table, start, digests[start:end], end, is_prompt=True)
            received.add(request.request_id)
        return KVConnectorOutput(finished_recving=received) if received else None

    def _report(self, output, sampled, received):
        self.scheduler.update_from_output(output, model_output(sampled, kv_connector_output=received))
        if (count := self.scheduler.num_spec_tokens) and not self.scheduler.scheduler_config.async_scheduling:
            self.scheduler.update_draft_token_ids(DraftTokenIds(list(sampled), [[0] * count for _ in sampled]))

    def _execute(self, output):
        started = [new.req_id for new in output.scheduled_new_reqs]
        for copy in output.kv_cache_block_copies or ():
            self.memory[copy.dst_block_id] = self.memory[copy.src_block_id]
        for new in output.scheduled_new_reqs:
            self._start(new.req_id, new.block_ids, new.num_computed_tokens)
        cached = output.scheduled_cached_reqs
        for name, blocks, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            if name in getattr(cached, "resumed_req_ids", ()):
                self._start(name, blocks, computed)
                started.append(name)
            elif blocks is not None:
                for table, more in zip(self.sequences[name].tables, blocks, strict=True):
                    table += more
        for name in started:
            self._read_states(name)
        # As in one layer of a model, the whole batch writes before any of it reads.
        drafts = output.scheduled_spec_decode_tokens
        steps = output.num_scheduled_tokens.items()
        starts = {name: self.sequences[name].computed for name, _ in steps}
        sampled = {name: self._write(self.sequences[name], count, len(drafts.get(name, ()))) for name, count in steps}
        for name, start in starts.items():
            self._read_kv(name, start)
        return sampled

    def _read_states(self, name):
        sequence = self.sequences[name]
        for number, (group, size, table) in enumerate(zip(self.layout, self.sizes, sequence.tables, strict=True)):
            last = sequence.computed - 1
            if (
                group.kind == "state"
                and last >= 0
                and self.memory[table[last // size], 0] != sequence.digests[last] ^ number
            ):
                raise WrongPage(f"request {name} resumed from another's state")

    def _read_kv(self, name, start):
        """All that the tokens from `start` on attend to."""
        sequence = self.sequences[name]
        for number, (group, size, table) in enumerate(zip(self.layout, self.sizes, sequence.tables, strict=True)):
            if group.kind == "state":
                continue
            first = 0
            if group.reach:
                first = max(0, start + 1 - group.reach) if group.kind == "window" else start - start % group.reach
            found = self.memory[table, :size].ravel()[first : sequence.computed]
            if len(wrong := np.flatnonzero(found != sequence.digests[first : sequence.computed] ^ number)):
                raise WrongPage(f"request {name} read another's KV at token {first + wrong[0]}")

    def _start(self, name, blocks, computed):
        request = self.scheduler.requests[name]
        tokens, digests = greedy(request, request.max_tokens + 4 * (1 + self.scheduler.num_spec_tokens))
        self.sequences[name] = Sequence(list(map(list, blocks)), computed, request.num_tokens, tokens, digests)
        self.first_hits.setdefault(name, computed)

    def _write(self, sequence, count, drafts):
        """Returns the sampled tokens. The digest decides how many drafts are right."""
        start = sequence.computed
        accepted = sequence.digests[start] % (drafts + 1)
        sequence.computed += count - drafts + accepted
        written = sequence.digests[start : start + count].copy()
        written[sequence.computed - start :] = REJECTED_DRAFT
        for number, table in enumerate(sequence.tables):
            assert self.layout[number].kind != "full" or 0 not in table, "the null block was given to a request"
            self._store(number, table, start, written, sequence.computed, is_prompt=start < sequence.known - 1)
        self.seen["rejected drafts"] += drafts - accepted
        if sequence.computed < sequence.known:
            return []
        return sequence.tokens[sequence.computed - accepted : sequence.computed + 1]

    def _store(self, number, table, start, written, end, is_prompt):
        """Of a chunk of a prompt, only the state at its end is kept. Decoding leaves one at the end of each block."""
        size, places = self.sizes[number], np.arange(start, start + len(written))
        blocks = np.array(table)[places // size]
        if self.layout[number].kind != "state":
            self.memory[blocks, places % size] = written ^ number
            return
        self.memory[blocks, 0] = 0
        for place in range(start, end):
            if place == end - 1 or (not is_prompt and place % size == size - 1):
                self.memory[table[place // size], 0] = written[place - start] ^ number
