"""A fake worker that checks every position it reads, and traffic to run on it."""

import itertools
import random
import zlib

import numpy as np

from tests.support.sglang.engine import Request
from tests.support.sglang.models import VOCABULARY

# Media ids. The first two agree in their low 32 bits, and the last two in their high ones.
IMAGES = (2**62 + 5, 2**61 + 5, 2**61 + 6)


class WrongPage(AssertionError):
    pass


def stamps(tokens, options):
    """What stands for each position's KV: a hash of the namespace and of all tokens up to it."""
    mixed = np.array(tokens, np.uint64) + np.arange(len(tokens), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for _ in range(2):
        mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    namespace = [options.get(name) for name in ("extra_key", "cache_salt", "lora_id")]
    return mixed.cumsum() + np.uint64(zlib.crc32(repr(namespace).encode()))


def next_token(kv):
    return int(kv[-1] % np.uint64(VOCABULARY))


def answer_to(request):
    """What the request must get, whatever the cache did."""
    tokens = list(request.prompt)
    for _ in range(request.answer_len):
        tokens.append(next_token(stamps(tokens, request.options)))
    return tokens[len(request.prompt) :]


class CheckingWorker:
    """Writes stamps where a model writes KV, then reads each request's whole row, as attention does.

    With `draft`, a position also holds the token after it, as the KV of EAGLE's draft model does.
    """

    def __init__(self, engine, *, draft=False):
        self.rows = engine.scheduler.req_to_token_pool.req_to_token.numpy()
        size = engine.scheduler.max_total_num_tokens + engine.scheduler.page_size
        self.kv, self.followers, self.draft = np.zeros(size, np.uint64), np.zeros(size, np.int64), draft
        self.options, engine.forward = engine.options, self.forward

    def forward(self, batch):
        counts = batch.extend_lens if batch.forward_mode.is_extend() else [1] * len(batch.reqs)
        cuts = np.cumsum(counts)[:-1]
        inputs, places = np.split(batch.input_ids.numpy(), cuts), np.split(batch.out_cache_loc.numpy(), cuts)
        written = []
        for req, length, new, place in zip(batch.reqs, batch.seq_lens.tolist(), inputs, places, strict=True):
            known, start = req.origin_input_ids + req.output_ids, length - len(new)
            tokens = [*known[:start], *new.tolist()]
            kv = stamps(tokens, self.options[req.rid])
            followers = [*tokens[1:], known[length] if length < len(known) else next_token(kv)]
            self.kv[place], self.followers[place] = kv[start:], followers[start:]
            written.append((req, kv, followers))

        for req, kv, followers in written:
            row = self.rows[req.kv.req_pool_idx, : len(kv)]
            if (self.kv[row] != kv).any() or (self.draft and (self.followers[row] != followers).any()):
                raise WrongPage(f"request {req.rid} read another prefix's KV")
        return [next_token(kv) for _, kv, _ in written]


def traffic(count, *, seed=0, aborts=False):
    """Chats that repeat, branch and continue, in a few namespaces, with images and in bursts of equal prompts."""
    rng = random.Random(seed)

    def text(shortest, longest):
        return rng.choices(range(1, 4), k=rng.randint(shortest, longest))

    namespaces = [{}, {}, {}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}, {"lora_id": "b"}]
    system_prompts = [text(length, length) for length in (1, 16, 32, 48)]
    requests = []
    while len(requests) < count:
        earlier, kind = rng.choice(requests[-20:] or [Request([1], 1)]), rng.random()
        prompt, options = list(earlier.prompt), earlier.options
        if kind < 0.25 or len(prompt) > 150:
            prompt, options = rng.choice(system_prompts) + text(0, 60), rng.choice(namespaces)
        elif kind < 0.5:
            prompt += answer_to(earlier) + text(0, 20)
        elif kind < 0.6:
            prompt = prompt[: max(16, len(prompt) // 16 * 16)]
        elif kind < 0.7:
            prompt = [rng.randint(1, 3), *prompt[1 : rng.randint(1, len(prompt))], *text(0, 20)]
        elif kind < 0.8:
            options = rng.choice(namespaces)
        else:
            prompt = [*rng.choice(system_prompts), *[rng.choice(IMAGES)] * 6, *text(1, 10)]
        for _ in range(rng.choice((1, 1, 3))):
            abort_after = rng.randint(1, 12) if aborts and rng.random() < 0.15 else None
            requests.append(Request(prompt, rng.choice((1, 2, 5, 9, 17)), options, abort_after))
    return requests[:count]


def chats(count, *, block=16, seed=0):
    """Most prompts are asked once, and a chat that has come back tends to come back again.

    Each is whole blocks and one token more, so that the next turn repeats all that a window or a state was saved for.
    """
    rng, due, requests = random.Random(seed), {}, []
    for now in range(count):
        earlier = due.pop(now, [])
        blocks = rng.randint(1, 2) if earlier else rng.randint(4, 12)
        history = earlier + rng.choices(range(1, VOCABULARY), k=block * blocks)
        requests.append(Request([*history, 0], 2))
        if rng.random() < (0.9 if earlier else 0.15) and len(history) < 30 * block:
            due[next(later for later in itertools.count(now + rng.randint(20, 60)) if later not in due)] = history
    return requests
