"""Finds the windows and states that a conversation has left behind."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from radixlib.integrations.vllm._victims import key_of

_VERY_LONG = 2**30


@dataclass(slots=True)
class _PromptEnd:
    resumed_at: int  # tokens, or 0 unless that is the end of an earlier prompt
    continuations: int = 0


class Checkpoints:
    """A window or recurrent group resumes only where vLLM has kept its blocks, as it does at the end of each prompt.

    The next turn resumes there, and the one after it only if it edits a message. After that, the blocks are of no use.
    """

    def __init__(self, groups: Sequence[Any], pool: Any) -> None:
        self._groups = {number: group for number, group in enumerate(groups) if skips_tokens(group)}
        self._unit: int = pool.hash_block_size
        self._alignment: int = getattr(groups[0], "cache_hit_alignment_tokens", groups[0].block_size)
        self._most: int = pool.num_gpu_blocks
        self._prompt_ends: OrderedDict[bytes, _PromptEnd] = OrderedDict()

    def left_behind(self, request: Any, hit: int) -> set[bytes]:
        """The blocks that a request makes needless, when it is admitted with a hit of so many tokens."""
        hashes = request.block_hashes
        end = min(request.num_prompt_tokens - 1, len(hashes) * self._unit) // self._alignment * self._alignment
        if not self._groups or end <= hit:
            return set()
        resumed = self._prompt_ends.get(self._hash_at(hashes, hit)) if hit else None
        self._prompt_ends.setdefault(self._hash_at(hashes, end), _PromptEnd(hit if resumed else 0))
        if len(self._prompt_ends) > self._most:
            self._prompt_ends.popitem(last=False)
        if resumed is None:
            return set()
        resumed.continuations += 1
        before = self._prompt_ends.get(self._hash_at(hashes, resumed.resumed_at)) if resumed.resumed_at else None
        if before is None or before.continuations > 1:  # such as a document that many prompts begin with
            return set()
        return self._keys_at(hashes, resumed.resumed_at) - self._keys_at(hashes, hit)

    def clear(self) -> None:
        self._prompt_ends.clear()

    def _keys_at(self, hashes: Sequence[bytes], tokens: int) -> set[bytes]:
        keys = set()
        for number, group in self._groups.items():
            size = group.block_size
            first_end = (group.get_num_skipped_tokens(tokens) // size + 1) * size
            keys |= {key_of(self._hash_at(hashes, end), number) for end in [*range(first_end, tokens, size), tokens]}
        return keys

    def _hash_at(self, hashes: Sequence[bytes], tokens: int) -> bytes:
        return hashes[tokens // self._unit - 1]


def skips_tokens(group: Any) -> bool:
    """Whether it is a window, chunked or recurrent group."""
    return bool(group.get_num_skipped_tokens(_VERY_LONG))
