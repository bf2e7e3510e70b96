from collections.abc import Mapping
from typing import Any

def prompt_of(body: Mapping[str, Any], *, media_chars: int = 0) -> str | list[int]:
    """The prompt of a request in any engine's dialect, to pass to `Router.route`.

    A conversation gives text that covers tools, roles, content, tool calls and the identity of images and other media,
    and each turn's text is a prefix of the next one's. A plain prompt, of text or token ids, comes back as it is, and
    a batch as its prompts end to end. A body with no prompt gives "". A field of the wrong shape raises TypeError or
    ValueError.

    Each medium is padded to `media_chars` characters, so that it weighs on a worker as its tokens do. An image of 900
    tokens is 3,600 characters at a router's default `chars_per_token`.
    """
