"""Format 1 of replicas' updates and snapshots. The tests hold the library to the functions of this file.

Updates are zero or more batches, end to end. Numbers are little-endian. `u64` is an unsigned integer of 64 bits, and
`f32` is a float that gives seconds. Fields that are marked as unused are written as zero, and ignored.

A batch:

    4 bytes, u32   `RXUP`, and the version
    u64            The checksum: the `digest` of the rest of the batch
    u64            The size of the whole batch in bytes
    u64            The text digest of the replica's name. This and the next two are 0 in a snapshot.
    u64            The sender: an odd number that is drawn anew each time that a replica starts
    u64            The sender's count of batches, from 1
    the rest       Records

A record begins with its size (u32, a multiple of 8), its kind (u8), a detail (u8) and two unused bytes. A *route* below
is the sender's count of routes (u64, from 1), the text digest of the worker's URL (u64), the prompt's tokens (u32), and
how many of those are not expected to be cached (u32). A request on split pools is two routes.

    1   Start        A route, and a prompt unless the detail is 0
    2   First token  The route's number (u64), the engine's cached tokens (u32, all ones if unknown), and the wait (f32)
    3   End          The route's number. The detail is 0 if the prompt was never computed, 1 if it was answered, else 2.
    4   Open routes  For each of the sender's: the route, and 1 if it has had its first token or else 0 (u64)
    5   Held prompt  The worker (u64), the time since its last use (f32), four unused bytes, and a prompt
    6   Sticky key   The key's text digest, its worker, and its standby worker or 0 (each u64), how often it has been
                     placed (u32), and the time since its last use (f32)
    7   Name         The name's text digest, and its worker (each u64)
    8   Unstreamed   The number (u64) of the route whose start follows. It will have no first token.
    9   Tag          That number too, the text digests of its session id and of its text after the last whole block
                     (each u64), the text's length (u32), and four unused bytes
    10  Counts       A tagged route's number (u64), and the engine's prompt and cached tokens (each u32, all ones if
                     unknown)

A snapshot has kinds 5 to 7, each with the most recently used first. Of two versions of a sticky key, the one that has
been placed more often holds, and then the one whose workers have the higher digests.

A prompt begins with its `space` (u64), its block size in tokens or characters (u32), and a count (u32, at least 1).

- With a block size of 0, the count is the prompt's length. Its token ids or code points follow, in 1, 2 or 4 bytes each
  as the record's detail says, padded to a multiple of 8 bytes. Release 0.2.0 wrote these. They are read, and never
  written.
- With any other, the detail is 8. The count is the length of the opening, which is the first block or all of a shorter
  prompt, plus the number of later whole blocks. The `opening_digest` follows, and then the `digest` of each later block
  (each u64). Tokens are digested at 4 bytes each, and text at the narrowest of 1, 2 or 4 bytes a character that fits
  the block. In a snapshot, an opening that the index has partly forgotten keeps its digest and has a smaller count.
"""

import struct

MASK = 2**64 - 1  # all arithmetic is modulo 2**64


def mix(x):
    x &= MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def digest(data):
    whole, result = len(data) // 32 * 32, len(data)
    pieces = [data[start : min(start + 2048, whole)] for start in range(0, whole, 2048)]
    for piece in pieces + ([data[whole:].ljust(32, b"\0")] if whole < len(data) else []):
        sums = [0, 0]
        for place, (word,) in enumerate(struct.iter_unpack("<Q", piece)):
            for side in (0, 1):
                x = word ^ mix((2 * place + side + 1) * 0x9E3779B97F4A7C15)
                sums[side] = sums[side] + (x & 0xFFFFFFFF) * (x >> 32) & MASK
        result = mix(result + sums[0] + (sums[1] << 32 | sums[1] >> 32))
    return result


def spread(x):
    for _ in range(2):
        x &= MASK
        x = (x ^ x >> 32) * 0xD6E8FEB86659FD93 & MASK
    return x ^ x >> 32


def opening_digest(symbols):  # token ids or code points
    chain = 0
    for symbol in symbols:
        chain = (chain + symbol + 1) * 0x9E3779B97F4A7C15 & MASK
    return spread(chain) | 1 << 63


def text_digest(text):
    widest = max(map(ord, text), default=0)
    width = 1 if widest < 2**8 else 2 if widest < 2**16 else 4
    return spread(digest(b"".join(ord(one).to_bytes(width, "little") for one in text)) + width)


def value_digest(value):
    if isinstance(value, tuple):
        result = 0
        for part in value:
            result = spread(result + 1) ^ value_digest(part)
        return spread(result + 1)
    if isinstance(value, bytes):
        return spread(digest(value) - 1)
    if isinstance(value, int):
        return spread(text_digest(hex(value)) + 2)
    return 0 if value is None else text_digest(value)


def space(is_text, model, namespace):  # `model` is None where the workers were added with a model
    if model is None and namespace is None:
        return int(is_text)
    return (spread(spread(value_digest(model) + 1) ^ value_digest(namespace)) << 1 | is_text) & MASK
