"""The limits on a trace, far above real use. Past one, reading stops with a `TraceError`."""

MAX_LINE = 2**26  # characters in one line, or in one row that spans lines
MAX_NESTING = 100  # JSON objects and arrays inside one another
MAX_TOKENS = 2**26  # in one prompt, or one answer
MAX_BLOCK_SIZE = 2**20
MAX_BLOCKS = 2**28  # block ids in a whole trace, each request counting at least one
MAX_TIME = 1e19  # a timestamp, in its own unit: a Unix time in nanoseconds fits
MAX_MEDIA_TOKENS = 2**20  # that a log may state for a prompt beyond what its text could hold


def too_many_blocks() -> str:
    return f"the trace has more than the limit of {MAX_BLOCKS:,} blocks; replay it in parts"
