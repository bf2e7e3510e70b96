"""`radixlib serve` on a clock that another process keeps, as one double in the file that is the first argument."""

import mmap
import sys

from radixlib.serve._command import make_router, run
from radixlib.serve._flags import parse_options

if __name__ == "__main__":
    with open(sys.argv[1], "r+b") as file:
        clock = memoryview(mmap.mmap(file.fileno(), 8)).cast("d")
    options = parse_options(sys.argv[2:])
    run(make_router(options, lambda: clock[0]), options)
