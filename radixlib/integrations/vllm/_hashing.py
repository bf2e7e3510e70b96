"""Lets an engine leave out the hashing of blocks, which is a fifth of its scheduler's time."""

from typing import Any

from vllm.v1.engine.core import EngineCore

# The second tells the API servers to hash prompts ahead of the engine, from vLLM 0.35.
_HASHING_ATTRIBUTES = ("request_block_hasher", "prefix_hash_config")


class _NoneIfUnread:
    """An attribute of an engine that reads as None while that engine's scheduler needs no hashes."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, engine: Any, owner: type | None = None) -> Any:
        if engine is None:
            return self
        skipped = getattr(vars(engine).get("scheduler"), "skips_block_hashes", False) is True
        return None if skipped else vars(engine).get(self._name)

    def __set__(self, engine: Any, value: Any) -> None:
        vars(engine)[self._name] = value


def let_engines_skip_hashing() -> None:
    """vLLM has no setting for it, and makes the hasher after the scheduler. Other engines here are not affected."""
    for name in _HASHING_ATTRIBUTES:
        setattr(EngineCore, name, _NoneIfUnread(name))
