"""From a request's body to the arguments of `Router.route`."""

from collections.abc import Mapping
from typing import Any

from radixlib.gateway.prompt import prompt_of

MEDIA_TOKENS = 900


def route_arguments(
    body: Mapping[str, Any], *, adapter: str | None = None, media_tokens: int = MEDIA_TOKENS, chars_per_token: float = 4
) -> dict[str, Any]:
    """The `prompt`, `adapter`, `namespace` and `streamed` for `Router.route`, of a request in any engine's dialect.

    An image, a sound or a file counts for `media_tokens`, at the router's `chars_per_token`. The `adapter` and the
    body's `cache_salt` keep KV apart on an engine, so they make the namespace. It raises what `prompt_of` does.
    """
    prompt = prompt_of(body, media_chars=round(media_tokens * chars_per_token))
    return {"prompt": prompt, "streamed": body.get("stream") is True, **separation_of(body, adapter)}


def separation_of(body: Mapping[str, Any], adapter: str | None) -> dict[str, Any]:
    salt = body.get("cache_salt")
    salt = salt if isinstance(salt, str) and salt else None
    return {"adapter": adapter, "namespace": (adapter, salt) if adapter or salt else None}
