"""Who sent a request."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from radixlib import ConfigError
from radixlib.serve._messages import HttpError
from radixlib.serve.options import Options

KEY_HEADERS = ("authorization", "x-api-key")  # Anthropic's clients use the second
OPERATOR = ""  # the tenant of `--api-key`, and of every request where no key is needed
MAX_NAME_LENGTH = 128


class Keys:
    """Raises `ConfigError` if they are wrong. No error quotes a key."""

    def __init__(self, options: Options) -> None:
        # By digest, so that the time of a look-up tells nothing of a key.
        self._owners = {digest_of(key): OPERATOR for key in options.api_key}
        entries = {f"tenant key {number}": entry for number, entry in enumerate(options.tenant_api_key, 1)}
        if options.tenant_api_key_file is not None:
            entries |= read_entries(Path(options.tenant_api_key_file))
        for where, entry in entries.items():
            name, _, key = map(str.strip, entry.partition(":"))
            if not (0 < len(name) <= MAX_NAME_LENGTH and key and (name + key).isprintable()):
                raise ConfigError(f"{where} must be NAME:KEY, with a name of at most {MAX_NAME_LENGTH} characters")
            if self._owners.setdefault(digest_of(key), name) != name or key == options.worker_key:
                raise ConfigError(f"{where}: the key of {name!r} is also another tenant's, --api-key or the workers'")

    def tenant_of(self, headers: Mapping[str, str]) -> str:
        """Raises `HttpError` unless the request has one of the keys, or there are none."""
        if not self._owners:
            return OPERATOR
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        for offered in token.strip() if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", ""):
            if (tenant := self._owners.get(digest_of(offered))) is not None:
                return tenant
        raise HttpError(401, "the API key is missing or wrong")


def read_entries(path: Path) -> dict[str, str]:
    """By where each stands."""
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{path}: {getattr(error, 'strerror', None) or 'it is not UTF-8 text'}") from None
    entries = {f"{path}, line {number}": line for number, line in enumerate(lines, 1) if line and line[0] != "#"}
    if not entries:  # it may be half written, and must not open the server to all
        raise ConfigError(f"{path} has no NAME:KEY line")
    return entries


def digest_of(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
