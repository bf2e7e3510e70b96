from typing import Self, final

from radixlib._types import Tokens

BLOCK_TOKENS: int
BLOCK_CHARACTERS: int

@final
class BlockIds:
    def __new__(cls, secret: bytes) -> Self: ...
    def of(self, prompt: str | Tokens, scope: int) -> bytes: ...

def sip_hash_of(key_low: int, key_high: int, first: int, second: int) -> int: ...
