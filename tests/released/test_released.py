"""A program written against a release keeps working. The lists beside this file say what each release offered."""

import contextlib
import importlib
import inspect
import re
from pathlib import Path

import pytest

from radixlib.cli import main

# Defaults that gave a wrong result. Copies of a block went uncounted where an engine removes each on its own.
CORRECTED_DEFAULTS = {"count_copies": None, "count_event_copies": None}


def lines_of(pattern):
    lines = [line for path in sorted(Path(__file__).parent.glob(pattern)) for line in path.read_text().splitlines()]
    return [line for line in lines if not line.startswith("#")]


def signature_of(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


def breaks(old, new):
    """The ways in which a call that fitted `old` would fail with `new`, or mean something else."""
    positional = [each for each in new.parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    for position, was in enumerate(old.parameters.values()):
        now, default = new.parameters.get(was.name), CORRECTED_DEFAULTS.get(was.name, was.default)
        if now is None:
            yield f"{was.name} is gone"
        elif was.kind <= was.POSITIONAL_OR_KEYWORD and positional[position : position + 1] != [now]:
            yield f"{was.name} has moved"
        elif now.kind == now.POSITIONAL_ONLY != was.kind:
            yield f"{was.name} is no longer a keyword"
        elif default is not was.empty and (now.default is now.empty or default not in (..., now.default)):
            yield f"{was.name} has another default"
    for now in new.parameters.values():
        is_optional = now.default is not now.empty or now.kind in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
        if now.name not in old.parameters and not is_optional:
            yield f"{now.name} is new and required"


@pytest.mark.parametrize("line", lines_of("*-names.txt"), ids=lambda line: line.split("(")[0])
def test_a_released_name_takes_the_same_calls(line):
    module, name, member, parameters = re.fullmatch(r"([\w.]+):(\w+)(?:\.(\w+))?(?:\((.*)\))?", line).groups()
    module = importlib.import_module(module)
    assert name in module.__all__
    thing = getattr(module, name)
    if member is not None:
        assert hasattr(thing, member) or member in thing.__dataclass_fields__
        thing = getattr(thing, member, None)
    if parameters is not None:
        new = inspect.signature(thing)
        new = new.replace(parameters=[each for each in new.parameters.values() if each.name != "self"])
        assert list(breaks(signature_of(parameters), new)) == []


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        ("a, b=1, d=0, *, c=2, e=0", False),
        ("a, b=1, c=2, **more", False),
        ("a, b=1", True),
        ("a, d=0, b=1, *, c=2", True),
        ("a, *, b=1, c=2", True),
        ("a, /, b=1, *, c=2", True),
        ("a, b=0, *, c=2", True),
        ("a, b, *, c=2", True),
        ("a, b=1, *, c=2, d", True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(new, is_break):
    assert any(breaks(signature_of("a, b=1, *, c=2"), signature_of(new))) == is_break


@pytest.mark.parametrize("line", lines_of("*-flags.txt"))
def test_a_released_flag_is_still_there(line, capsys):
    command, flag = line.split()
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    assert re.search(rf"^  (-\w, )?{flag}[ ,\n]", capsys.readouterr().out, re.MULTILINE)
