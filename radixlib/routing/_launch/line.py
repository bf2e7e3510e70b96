"""From a command line as someone pasted it to the gateway's own words, as a shell would pass them."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from radixlib._core.arguments import brief
from radixlib.errors import ConfigError

_OPERATOR = r"(?P<redirection>(?:\d*|&)(?:>>|>\||[<>]&?))|(?P<separator>[;&|]+)"
_WORD = r"""(?P<word>(?:[$<>]\([^)]*\)|`[^`]*`|'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[^\s'"\\;&|<>])++)"""
# Pasted lines often lack their backslashes, so a line that is indented, or starts with a flag or a URL, goes on.
_NEW_LINE = r"(?P<new_line>\n(?![\s#-]|\S*://|$))"
_TOKEN = re.compile(rf"{_NEW_LINE}|\s|#[^\n]*|`#[^`]*`|(?![<>]\()(?:{_OPERATOR})|{_WORD}|(?P<stray>.)", re.DOTALL)
_PROGRAM = re.compile(
    r"((sglang|vllm)_router|smg)\.[\w.]+"
    r"|(\S*[/\\])?(smg|amg|(sglang|vllm)[-_]router|(sgl|shepherd)-model-gateway)(\.exe|:\S+)?"
)


class LaunchLine(NamedTuple):
    words: list[str]
    names_program: bool
    starts_engines: bool  # such a launcher takes all of the engine's flags too


def read_launch_line(args: Sequence[str] | str) -> LaunchLine:
    if not isinstance(args, Sequence) or not all(isinstance(word, str) for word in args):
        raise TypeError(f"args must be a str or a list of them, not {brief(args)}")
    commands = _commands(_tokens_of_line(args) if isinstance(args, str) else _tokens_of_words(args))
    lines = [line for words in commands if (line := _gateways_part(words))]
    if len(lines) > 1:
        raise ConfigError("the launch line has flags in more than one command; quote any ';', '&' or '|' in a value")
    if commands and not lines:
        raise ConfigError(f"{commands[0][0]!r} is not a flag, and follows none")
    return lines[0] if lines else LaunchLine([], False, False)


def _tokens_of_line(line: str) -> Iterator[tuple[str | None, str]]:
    for token in _TOKEN.finditer(re.sub(r"\\[ \t]*\r?\n", " ", line.removeprefix("\ufeff"))):
        if token["stray"]:
            raise ConfigError(f"the launch line cannot be split into words: nothing closes its {token['stray']}")
        if token.lastgroup:
            yield token.lastgroup, token[0]


def _tokens_of_words(words: Sequence[str]) -> Iterator[tuple[str | None, str]]:
    """A list that was split at the spaces of a line still has its operators."""
    for word in words:
        operator = re.match(_OPERATOR, word)
        if operator and (operator["redirection"] or operator[0] == word):
            yield operator.lastgroup, operator[0]
            word = word[operator.end() :]
            if not word:
                continue
        yield "word", shlex.quote(word)


def _commands(tokens: Iterator[tuple[str | None, str]]) -> list[list[str]]:
    commands: list[list[str]] = [[]]
    for kind, text in tokens:
        if kind == "redirection":
            next(tokens, None)  # the file
        elif kind == "new_line" and "".join(commands[-1][:1]).startswith("--"):
            continue  # flags alone are no script
        elif kind in ("separator", "new_line"):
            commands.append([])
        else:
            try:
                commands[-1].append(" ".join(shlex.split(text)))
            except ValueError as error:
                raise ConfigError(f"the launch line cannot be split into words: {error}") from None
    return [words for words in commands if words]


def _gateways_part(words: list[str]) -> LaunchLine | None:
    """What follows the gateway's name, whatever runs it: `nohup`, `docker run`, `python -m` or `NAME=value`."""
    if words[0].startswith("--"):
        return LaunchLine(words, False, False)
    for position, word in enumerate(words):
        if _PROGRAM.fullmatch(word):
            rest = words[position + 1 :]
            action = rest.pop(0) if rest[:1] in (["launch"], ["start"], ["serve"], ["server"]) else word
            is_value = position > 0 and words[position - 1] in ("cd", "--name", "-p", "--bin")
            if not is_value and (not rest or rest[0].startswith("--")):
                return LaunchLine(rest, True, action.endswith(("serve", "server")))
    return None
