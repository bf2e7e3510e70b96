"""The compiled parts of the `adaptive` policy."""
