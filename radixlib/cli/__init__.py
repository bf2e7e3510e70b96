"""The `radixlib` command. Each subcommand is a module with `ABOUT`, `add_options` and `run`."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from radixlib import RadixError, __version__
from radixlib.cli import calibrate, curve, plan, simulate
from radixlib.cli.arguments import Parser
from radixlib.replay._labels import printable
from radixlib.replay.plots import check_plot_path

__all__ = ["main"]

_BAD_INPUT = 2
_INTERRUPTED = 130
_CLOSED_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the program, and return its exit status."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        if arguments[:1] == ["serve"]:  # it has flags of its own, and needs an extra
            return int(importlib.import_module("radixlib.serve").main(arguments[1:]))
        options = _parser().parse_args(arguments)
        if getattr(options, "plot", None) is not None:
            check_plot_path(options.plot)
        status: int = options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return _CLOSED_PIPE
    except MemoryError:
        print("radixlib: out of memory; try a shorter trace or a smaller fleet", file=sys.stderr)
        return 1
    except (RadixError, ValueError, OSError, ImportError) as error:
        print(f"radixlib: {printable(str(error))}", file=sys.stderr)
        return _BAD_INPUT
    return status


def _parser() -> Parser:
    parser = Parser(prog="radixlib", description="Route LLM requests, or replay a trace of them to size a fleet.")
    parser.add_argument("--version", action="version", version=f"radixlib {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{serve,calibrate,plan,simulate,curve}")
    commands.add_parser("serve", help="run a router in front of inference engines")
    lists = "An option marked ,... takes a list. A policy's options follow its name: cache_aware:cache_threshold=0.5."
    for name, module in (("calibrate", calibrate), ("plan", plan), ("simulate", simulate), ("curve", curve)):
        command = commands.add_parser(name, help=module.ABOUT, description=module.ABOUT)
        command.epilog = None if module is calibrate else lists
        command.set_defaults(run=module.run)
        module.add_options(command)
    return parser
