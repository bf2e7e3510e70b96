"""Chats as text, and an engine that tokenizes them and tags its KV events, as vLLM and SGLang do."""

import random
import zlib
from dataclasses import dataclass, field

from radixlib import CacheManager, HostTier
from radixlib.events import BlockRemoved, BlockStored

IMAGE, IMAGE_TOKENS = "\N{OBJECT REPLACEMENT CHARACTER}", 150
WINDOW_GROUP, FULL_GROUP = 0, 1


def tokenize(text):
    """A word is a token, so prose has six characters for one and figures have two."""
    tokens = []
    for word in text.split():
        tokens += [zlib.crc32(word.encode()) >> 1] * (IMAGE_TOKENS if IMAGE in word else 1)
    return tokens


@dataclass
class Engine:
    """`answer` serves one request. An engine that `stores_at_once` announces an answer when it ends, as SGLang does."""

    capacity: int = 24_000
    block_size: int = 16
    eviction: str = "adaptive"
    stores_at_once: bool = False
    repeats_tags: bool = True
    is_hybrid: bool = False
    host_capacity: int = 0
    manager: CacheManager = field(init=False)

    def __post_init__(self):
        self.restart()

    def restart(self):
        host = HostTier(self.host_capacity // self.block_size * self.block_size) if self.host_capacity else None
        capacity = self.capacity // self.block_size * self.block_size
        self.manager = CacheManager(capacity, self.block_size, self.eviction, events=True, host=host)

    def answer(self, prompt, answer, tag, namespace=None):
        """The prompt's tokens, its hit on the device and on the host, and the events before and after its token."""
        tokens, size = tokenize(prompt), self.block_size
        loaded = self.manager.load_back(tokens, namespace) if self.host_capacity else 0
        early = self._events(None)
        with self.manager.acquire(tokens, namespace) as lease:
            early += self._events(None)
            lease.commit(len(tokens))
            early, late = early + self._events(tag), []
            written = tokenize(answer)[:-1]  # the last token has no KV
            step = len(written) if self.stores_at_once else size
            for start in range(0, len(written), max(step, 1)):
                lease.extend(written[start : start + step])
                lease.commit(lease.length)
                late += self._events(tag)
            return len(tokens), lease.cached_len - loaded, loaded, early, late

    def _events(self, tag):
        for transfer in self.manager.take_transfers() if self.host_capacity else ():
            transfer.complete()
        groups = (WINDOW_GROUP, FULL_GROUP) if self.is_hybrid else (None,)
        tag = tag if self.repeats_tags else None
        return [copy for event in self.manager.take_events() for group in groups for copy in sent(event, tag, group)]


def sent(event, tag, group):
    """A window group names the same hashes, and drops them at once."""
    if isinstance(event, BlockRemoved):
        return [BlockRemoved(event.block_hashes, tier=event.tier, group=group)]
    place = event.block_hashes, event.parent_block_hash, event.token_ids, event.block_size
    kind = {"tier": event.tier, "group": group, "full_attention": group != WINDOW_GROUP}
    stored = BlockStored(*place, namespace=event.namespace, session_id=tag, **kind)
    return [stored, BlockRemoved(event.block_hashes, group=group)] if group == WINDOW_GROUP else [stored]


@dataclass
class Chats:
    """Conversations that take turns at random, after a system prompt that all share. Each ends after a few turns."""

    seed: int = 0
    open_chats: int = 30
    answer_words: int = 60
    has_reasoning: bool = False  # which the next turn leaves out, so that it cannot hit the answer
    has_images: bool = False
    system_words: int = 200

    def turns(self, count):
        """Each is its conversation's number, its prompt and its answer."""
        rng = random.Random(self.seed)

        def words(count):
            letters = rng.choice([2, 6, 6])
            return "".join(f"{rng.randrange(36**letters):0{letters}x}"[:letters] + " " for _ in range(count))

        system, chats = words(self.system_words), {}
        for number in range(count):
            place = rng.randrange(self.open_chats)
            name, history = chats.get(place) or (number, system)
            image = f"{number}{IMAGE * 600} " if self.has_images and rng.random() < 0.3 else ""
            prompt = f"{history}user: {image}{words(rng.randint(20, 400))}assistant: "
            answer = words(rng.randint(self.answer_words // 2, self.answer_words * 3 // 2))
            yield name, prompt, f"thinking {answer}" if self.has_reasoning else answer
            chats[place] = None if rng.random() < 0.25 else (name, prompt + answer)


def prediction_error(router, engines, turns, *, counts=False, streamed=True, lag=0, namespace=None, own_ids=False):
    """The router's error as a share of the prompts' tokens, over the later three quarters of the turns.

    With a `lag` of 1, the prompt's events come after its first token. With 2, all come after the route has ended.
    """
    turns, error, total = list(turns), 0, 0
    for number, (name, prompt, answer) in enumerate(turns):
        session_id = f"chat {name}" if own_ids else None
        route = router.route(prompt, namespace=namespace, streamed=streamed, session_id=session_id)
        url = route.worker.url
        tokens, hit, loaded, early, late = engines[url].answer(prompt, answer, route.session_id, namespace)
        steps = [
            lambda url=url, early=early: router.apply_events(url, early),
            route.first_token if streamed else lambda: None,
            lambda url=url, late=late: router.apply_events(url, late),
            lambda r=route, hit=hit + loaded, n=tokens: r.release(hit, prompt_tokens=n) if counts else r.release(),
        ]
        for step in [(0, 1, 2, 3), (1, 0, 3, 2), (1, 3, 0, 2)][lag]:
            steps[step]()
        if number >= len(turns) // 4:
            error, total = error + abs(route.matched_tokens - hit - 0.75 * loaded), total + tokens
    return error / total
