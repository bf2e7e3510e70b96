"""Prints requirements from pyproject.toml, so that installing them does not compile the package again."""

import argparse
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

PYPROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
GROUPS = {
    "build": PYPROJECT["build-system"]["requires"],
    "required": PYPROJECT["project"]["dependencies"],
    **PYPROJECT["project"]["optional-dependencies"],
}


def requirements_of(groups: list[str]) -> Iterator[str]:
    for requirement in (requirement for group in groups for requirement in GROUPS[group]):
        own_extras = re.fullmatch(r"radixlib-kv\[(.*)\]", requirement)
        yield from requirements_of(own_extras[1].split(",")) if own_extras else [requirement]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="+", choices=GROUPS)
    parser.add_argument("--lowest", action="store_true", help="pin each to its lower bound")
    options = parser.parse_args()
    for requirement in requirements_of(options.groups):
        print(requirement.replace(">=", "==") if options.lowest else requirement)
