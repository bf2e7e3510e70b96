"""Side-by-side comparisons. Every module here that has `TITLE` and `ROWS` is one table of `make bench-peers`."""
