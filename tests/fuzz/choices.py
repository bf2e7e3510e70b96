"""Turns the fuzzer's bytes into choices, JSON values and changed documents."""

import itertools
import math

EDGES = [0, 1, -1, 2, 3, 16, 64, 255, 512, 2**16, 2**20, 2**26, 2**26 + 1, 2**31 - 1, 2**31, 2**32 - 1, 2**32]
EDGES += [2**40, 2**53 + 1, 2**63 - 1, -(2**63), 2**63, 2**64 - 1]
ODDITIES = [None, True, False, "", " ", "0", "1e400", "-0.0", "é", "\U0001f600", "\0", "\n", 0.5, -0.0, 1e-320, 1e308]
ODDITIES += [math.inf, -math.inf, math.nan, "\ud800", 2**64, -(2**64), 10**400]


class Choices:
    """As much of `random.Random` as the tests use, a byte for each choice, so that a small edit changes few choices."""

    def __init__(self, data):
        self._bytes = itertools.chain(data, itertools.cycle(range(256)))

    def random(self):
        return next(self._bytes) / 256

    def randrange(self, stop):
        return int.from_bytes(itertools.islice(self._bytes, 1 if stop <= 256 else 4)) % stop

    def randint(self, low, high):
        return low + self.randrange(high - low + 1)

    def choice(self, options):
        return options[self.randrange(len(options))]

    def value(self, words, depth=3):
        """Any value that JSON has, whose keys are `words` and whose strings often are."""
        match self.randrange(7 if depth else 5):
            case 0:
                return self.randrange(256)
            case 1:
                return self.choice(EDGES)
            case 2:
                return self.choice(ODDITIES)
            case 3:
                return self.choice(words)
            case 4:
                return "".join(chr(self.randrange(256)) for _ in range(self.randrange(24)))
            case 5:
                return [self.value(words, depth - 1) for _ in range(self.randrange(5))]
            case _:
                return {self.choice(words): self.value(words, depth - 1) for _ in range(self.randrange(4))}

    def edited(self, document, words):
        """A document with a few entries replaced, added, repeated or removed, at any depth."""
        for _ in range(self.randrange(5)):
            document = self._edited_once(document, words)
        return document

    def _edited_once(self, value, words):
        if not isinstance(value, (dict, list)) or not value or self.randrange(16) == 0:
            return self.value(words)
        value, is_table = value.copy(), isinstance(value, dict)
        key = self.choice(list(value) if is_table else range(len(value)))
        edit = self.randrange(8)
        if edit == 0:
            del value[key]
        elif edit <= 2:
            added = value[key] if edit == 1 else self.value(words)
            if is_table:
                value[self.choice(words)] = added
            else:
                value.insert(self.randrange(len(value) + 1), added)
        else:
            value[key] = self._edited_once(value[key], words)
        return value


def words_in(document):
    """Every key and string of a document, once."""
    if isinstance(document, dict):
        return words_in([*document, *document.values()])
    if isinstance(document, list):
        return sorted({word for item in document for word in words_in(item)})
    return [document] if isinstance(document, str) else []
