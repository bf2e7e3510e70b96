"""The approximate index, one block at a time and with no tree."""

import math


class ReferenceIndex:
    def __init__(self, max_size, block_size):
        self.max_size = max_size
        self.block_size = block_size
        self.held = {}  # (worker, namespace, prefix) -> when it was last sent
        self.claims = {}  # of those that no insert has confirmed -> the open inserts that cover them
        self.capacities = {}
        self.time = 0

    def prefixes(self, prompt):
        ends = (end for end in range(1, len(prompt) + 1) if end <= self.block_size or end % self.block_size == 0)
        return [prompt[:end] if isinstance(prompt, str) else tuple(prompt[:end]) for end in ends]

    def size_of(self, entries):
        return sum(1 if len(prefix) <= self.block_size else self.block_size for *_, prefix in entries)

    @property
    def size(self):
        return self.size_of({entry[1:] for entry in self.held})

    def of(self, worker):
        return [entry for entry in self.held if entry[0] == worker]

    def drop(self, entry):
        del self.held[entry]
        self.claims.pop(entry, None)

    def drop_oldest(self, entries):
        self.drop(min(entries, key=lambda entry: (self.held[entry], -len(entry[2]))))

    def insert(self, prompt, worker, namespace=None):
        self.confirm(self.place(prompt, worker, namespace))

    def place(self, prompt, worker, namespace=None):
        """Returns what `confirm` and `withdraw` need."""
        entries = [(worker, namespace, prefix) for prefix in self.prefixes(prompt)]
        self.time += 1
        for entry in entries:
            if entry not in self.held or entry in self.claims:
                self.claims.setdefault(entry, set()).add(self.time)
            self.held[entry] = self.time
        while self.size > self.max_size:
            self.drop_oldest(self.held)
        return self.time, worker

    def claimed_by(self, time):
        return [entry for entry, times in self.claims.items() if time in times]

    def confirm(self, placement):
        time, worker = placement
        for entry in self.claimed_by(time):
            del self.claims[entry]
        while self.size_of(set(self.of(worker)) - set(self.claims)) > self.capacities.get(worker, math.inf):
            self.drop_oldest(self.of(worker))

    def withdraw(self, placement):
        time, _ = placement
        for entry in self.claimed_by(time):
            self.claims[entry].remove(time)
            if not self.claims[entry]:
                self.drop(entry)

    def match(self, prompt, namespace=None):
        prefixes = set(self.prefixes(prompt))
        lengths = {}
        for worker, space, prefix in self.held:
            if space == namespace and prefix in prefixes:
                lengths[worker] = max(lengths.get(worker, 0), len(prefix))
        return lengths

    def remove_worker(self, worker):
        for entry in self.of(worker):
            self.drop(entry)
