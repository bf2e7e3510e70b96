"""The tree with the device's counters, its slots, and the handles and results that callers get."""
