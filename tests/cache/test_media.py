import numpy as np
import pytest

from radixlib import RadixCache, with_media

TOKENS = [1, 2, 3, *[32000] * 4, 4, *[32000] * 2, 5]


def shared(first, second):
    cache = RadixCache()
    cache.insert(with_media(TOKENS, first), range(len(TOKENS)))
    return cache.peek(with_media(TOKENS, second))


@pytest.mark.parametrize("other", [1 + 2**16, 1 + 2**32, 1 + 2**64, -1, "1", b"1", b"\1"])
def test_the_text_before_an_image_is_shared_and_another_image_is_not(other):
    assert shared([(3, 4, 1)], [(3, 4, other)]) == 3


def test_the_same_images_are_shared_in_any_order():
    assert shared([(3, 4, b"cat"), (8, 2, 7)], [[8, 2, np.int64(7)], (3, 4, bytearray(b"cat"))]) == len(TOKENS)
    assert shared([(3, 4, b"cat"), (8, 2, 7)], [(3, 4, b"cat"), (8, 2, 8)]) == 8


def test_an_image_matches_neither_its_placeholders_nor_itself_at_another_size():
    assert shared([(3, 4, b"cat")], []) == shared([(3, 4, b"cat")], [(3, 3, b"cat")]) == 3


def test_only_the_spans_of_a_copy_change():
    tokens = np.array(TOKENS, np.uint32)
    marked = with_media(tokens, [(3, 4, "cat")])
    assert tokens.tolist() == TOKENS
    assert np.flatnonzero(marked != tokens).tolist() == np.flatnonzero(marked >= 2**31).tolist() == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("media", "error", "message"),
    [
        ([(3, 4, "a"), (6, 2, "b")], ValueError, "overlap at token 6"),
        ([(8, 4, "a")], ValueError, "ends after"),
        ([(-1, 4, "a")], ValueError, "start"),
        ([(3, 0, "a")], ValueError, "length"),
        ([(3, 4, "")], ValueError, "empty"),
        ([(3, 4, None)], TypeError, "digest"),
        (None, TypeError, "media .* not None"),
        ((3, 4, "a"), TypeError, r"\(start, length, digest\)"),
    ],
)
def test_bad_spans(media, error, message):
    with pytest.raises(error, match=message):
        with_media(TOKENS, media)
