"""Giving images and other media an identity among the tokens."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from radixlib._core.arguments import brief, check_int
from radixlib._core.ids import token_array
from radixlib._types import Tokens


def with_media(tokens: Tokens, media: Iterable[tuple[int, int, bytes | str | int]]) -> NDArray[np.uint32]:
    """`tokens` with each placeholder span `(start, length, digest)` replaced by ids drawn from the content's digest.

    Give the result to the cache or router, and the original tokens to the model. The text before a span is shared as
    ever. The new ids have their top bit set, which no vocabulary's has, and each carries 31 bits of a hash of the
    digest, the span's length and its placeholders.
    """
    if not isinstance(media, Iterable):
        raise TypeError(f"media must be a list of (start, length, digest), not {brief(media)}")
    marked = token_array(tokens)
    covered = 0
    for start, length, digest in sorted((_checked(span, len(marked)) for span in media), key=lambda span: span[0]):
        if start < covered:
            raise ValueError(f"media spans overlap at token {start}")
        covered = start + length
        identity = len(digest).to_bytes(8, "little") + digest + marked[start:covered].astype("<u4").tobytes()
        marked[start:covered] = np.frombuffer(hashlib.shake_256(identity).digest(4 * length), "<u4") | np.uint32(2**31)
    return marked


def _checked(span: object, num_tokens: int) -> tuple[int, int, bytes]:
    if not isinstance(span, tuple | list) or len(span) != 3:
        raise TypeError(f"each of media must be (start, length, digest), not {brief(span)}")
    start, length = check_int(span[0], "a media span's start"), check_int(span[1], "a media span's length", 1)
    if start + length > num_tokens:
        raise ValueError(f"the media span at {start} of length {length} ends after the {num_tokens} tokens")
    return start, length, _tagged(span[2])


def _tagged(digest: object) -> bytes:
    if isinstance(digest, int | np.integer) and not isinstance(digest, bool):
        return b"i%x" % int(digest)
    if not isinstance(digest, str | bytes | bytearray):
        raise TypeError(f"a media digest must be bytes, a str or an int, not {brief(digest)}")
    if not digest:
        raise ValueError("a media digest must not be empty")
    return b"s" + digest.encode("utf-8", "surrogatepass") if isinstance(digest, str) else b"b" + digest
