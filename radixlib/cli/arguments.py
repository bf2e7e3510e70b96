"""What the command line adds to argparse: lists, and errors of one line."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

Item = TypeVar("Item")


def one(parse: Callable[[str], Item]) -> Callable[[str], Item]:
    """Makes argparse show the message of `parse` instead of its own."""

    def parse_argument(text: str) -> Item:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from error

    return parse_argument


def list_of(parse: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    def parse_items(text: str) -> list[Item]:
        items = [item.strip() for item in text.split(",") if item.strip()]
        if not items:
            raise ValueError("the list is empty")
        if any(re.match("0[0-9]", item) for item in items[1:]):
            raise ValueError(f"commas part the items of a list, so write {text!r} without thousands separators")
        return [parse(item) for item in dict.fromkeys(items)]

    return one(parse_items)


class Gather(argparse.Action):
    """`--policy a --policy b` is `--policy a,b`. Unlike argparse's own "extend", this replaces the default."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        before = getattr(namespace, self.dest)
        before = [] if before is self.default else before
        setattr(namespace, self.dest, before + [value for value in values if value not in before])


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)  # a later option would break scripts that abbreviate

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)
