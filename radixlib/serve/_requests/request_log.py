"""`--request-log`: a line for each request, with no text of it. docs/formats.md describes the format."""

import hashlib
import os
import secrets
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import msgspec

from radixlib import ConfigError, Tokens, Worker
from radixlib.gateway._block_ids import BLOCK_TOKENS, BlockIds
from radixlib.integrations.prometheus import without_password
from radixlib.serve._requests.log_file import LogFile
from radixlib.serve._requests.record import Record

VERSION = 1
SECRET_VARIABLE = "RADIXLIB_LOG_SECRET"
LEAST_SECRET_LENGTH = 16
MAX_REMEMBERED_SCOPE = 512  # characters
# An engine's own word could be any text, such as the stop string that a client chose.
STOP_REASONS = frozenset(
    """stop length tool_calls function_call content_filter abort error end_turn tool_use max_tokens stop_sequence
    pause_turn refusal completed incomplete failed cancelled max_output_tokens eos word limit""".split()  # noqa: SIM905
)

_Seconds = TypeVar("_Seconds", float, float | None)


class Line(msgspec.Struct, omit_defaults=True):
    radixlib_log: int
    time: float
    id: str
    path: str
    status: int
    duration: float
    attempts: int
    streamed: bool
    tenant: str | None = None
    model: str | None = None
    worker: str | None = None
    decode_worker: str | None = None
    queue_wait: float | None = None
    predicted_delay: float | None = None
    first_token: float | None = None
    predicted_tokens: int | None = None
    predicted_hits: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    estimated_output_tokens: int | None = None
    stop_reason: str | None = None
    session: str | None = None
    response: str | None = None
    previous_response: str | None = None
    characters: int | None = None
    block_size: int | None = None
    secret_id: str | None = None
    blocks: bytes | None = None  # in base64


class RequestLog:
    def __init__(self, path: str) -> None:
        self._secret = hashlib.sha256(read_secret()).digest()
        self._block_ids, self._secret_id = BlockIds(self._secret), self._digest(["secret"])[:4].hex()
        self._remembered_digest = lru_cache(maxsize=1024)(self._digest)
        self.file = LogFile(path, note_of_loss=lambda count: b'{"radixlib_log":%d,"dropped":%d}\n' % (VERSION, count))

    def describe(self, prompt: str | Tokens, scope: object) -> tuple[int | None, bytes]:
        """For `Record.prompt`. Prompts share KV only within a `scope`."""
        name = ascii(scope)
        digest = self._remembered_digest(name) if len(name) <= MAX_REMEMBERED_SCOPE else self._digest(name)
        ids = self._block_ids.of(prompt, int.from_bytes(digest))
        return len(prompt) if isinstance(prompt, str) else None, ids

    def write(self, records: Iterable[Record]) -> None:
        epoch = time.time() - time.monotonic()
        for record in records:
            self.file.add(msgspec.json.encode(self._line_of(record, rounded(epoch + record.arrived))) + b"\n")

    def _line_of(self, record: Record, began: float) -> Line:
        line = Line(
            VERSION, began, record.id, record.path, record.status, rounded(record.duration), record.attempts,
            record.is_streamed, record.tenant or None, record.model,
        )  # fmt: skip
        line.queue_wait = rounded(record.queue_wait)
        if (route := record.route) is not None:
            line.worker, line.predicted_delay = name_of(route.worker), rounded(route.expected_delay)
            line.decode_worker = None if route.decode_worker is route.worker else name_of(route.decode_worker)
            line.predicted_tokens, line.predicted_hits = route.num_tokens, route.matched_tokens
        if record.has_answer:
            line.first_token, line.prompt_tokens = rounded(record.first_token), record.prompt_tokens
            line.cached_tokens, line.output_tokens = record.cached_tokens, record.output_tokens
            line.estimated_output_tokens = record.estimated_output_tokens if record.output_tokens is None else None
            line.stop_reason = record.stop_reason if record.stop_reason in STOP_REASONS else None
        line.session, line.response = self._name(record.session), self._name(record.response_id)
        line.previous_response = self._name(record.previous_response_id)
        if record.prompt is not None:
            line.characters, line.blocks = record.prompt
            line.block_size, line.secret_id = BLOCK_TOKENS, self._secret_id
        return line

    def _name(self, name: str | None) -> str | None:
        return name and self._digest(name).hex()

    def _digest(self, value: object) -> bytes:
        return hashlib.blake2b(ascii(value).encode(), key=self._secret, digest_size=8).digest()


def name_of(worker: Worker) -> str:
    return without_password(worker.url) if "@" in worker.url else worker.url


def rounded(seconds: _Seconds) -> _Seconds:
    """To microseconds. `round(seconds, 6)` goes through decimal digits, at several times the cost."""
    return seconds and round(seconds * 1e6) / 1e6


def read_secret() -> bytes:
    """It is kept away from the log, and outlasts the process, so that a later run's ids match this one's."""
    if (given := os.environ.get(SECRET_VARIABLE)) is not None:
        if len(given) < LEAST_SECRET_LENGTH:
            raise ConfigError(f"{SECRET_VARIABLE} must have at least {LEAST_SECRET_LENGTH} characters")
        return os.fsencode(given)
    try:
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "radixlib/log-secret"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as new, suppress(FileExistsError):
                new.write(secrets.token_hex().encode())
                os.link(new.name, path)  # of servers that start together, the first one's stays
        secret = path.read_bytes().strip()
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"--request-log cannot keep its secret ({error}); set {SECRET_VARIABLE}") from None
    if len(secret) < LEAST_SECRET_LENGTH:
        raise ConfigError(f"{path} must have at least {LEAST_SECRET_LENGTH} characters")
    return secret
