"""Gives prompts their true lengths, where a trace's rows hold only text or only what a turn adds."""

import numpy as np
from numpy.typing import NDArray

from radixlib.replay.trace import offsets_of

_OWN = 2**31  # plus a row's number: stands for tokens that only that request and its later turns have


def resized(
    ids: NDArray[np.int32],
    lengths: NDArray[np.int64],
    stated: NDArray[np.int64],
    extends: NDArray[np.int64],
    block_size: int,
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """New ids and lengths for prompts whose `stated` length, where it is not 0, is not the one that they were cut at.

    A prompt that `extends` an earlier row keeps that row's whole blocks, and the rest is its own.

    Any other prompt is stretched. Stretching each by its own factor would cut shared text at different places, and
    nothing would match. So an old block keeps the end that it was first given, and only a prompt's new part takes up
    the difference. Each new block is then named by its place, and by the old block in which it ends.
    """
    offsets = offsets_of(lengths // block_size + 1)
    ends = np.full(ids.max() + 1, -1)
    keys: list[NDArray[np.int64]] = []
    new_lengths = stated.copy()
    for row, (length, earlier) in enumerate(zip(lengths.tolist(), extends.tolist(), strict=True)):
        if earlier >= 0:
            places = np.arange(stated[row] // block_size + 1)
            key = (_OWN + row << 31) + places
            kept = min(len(key), len(keys[earlier])) - 1
            key[:kept] = keys[earlier][:kept]
        else:
            old = ids[offsets[row] : offsets[row + 1]]
            whole = old[:-1]
            shared = int(np.count_nonzero(ends[whole] >= 0))
            known, rest = ends[whole[shared - 1]] if shared else 0, length - shared * block_size
            new_lengths[row] = stated[row] or known + rest
            steps = np.arange(1, len(whole) - shared + 1) * block_size
            ends[whole[shared:]] = known + steps * max(new_lengths[row] - known, 0) // max(rest, 1)
            places = np.arange(new_lengths[row] // block_size + 1)
            if len(steps):  # so that a next turn shares all of this one's whole blocks
                ends[whole[-1]] = max(ends[whole[-1]], places[-1] * block_size)
            key = (old[np.searchsorted(ends[whole], (places + 1) * block_size)].astype(np.int64) << 31) + places
            key[-1] = (int(old[-1]) << 31) + places[-1]
        keys.append(key)
    return np.concatenate(keys), new_lengths
