"""Walks the request types of the `openai` and `anthropic` packages, so that no new field goes unnoticed."""

import collections.abc
import functools
import importlib
import re
import typing

import pytest
from typing_extensions import get_type_hints, is_typeddict

from radixlib.gateway import prompt_of

TEXT = "Words that the model reads. " * 40
USER = [{"role": "user", "content": "hi"}]

REQUESTS = {
    "openai.types.chat.completion_create_params.CompletionCreateParamsBase": {"messages": USER},
    "openai.types.completion_create_params.CompletionCreateParamsBase": {"prompt": "hi"},
    "openai.types.embedding_create_params.EmbeddingCreateParams": {},
    "openai.types.responses.response_create_params.ResponseCreateParamsBase": {"input": USER},
    "anthropic.types.message_create_params.MessageCreateParamsBase": {"messages": USER},
    "anthropic.types.beta.message_create_params.MessageCreateParamsBase": {"messages": USER},
}

# Each pattern is of a whole path, as in `messages.content<image>.source<base64>.data`.
SETTINGS = (
    "(model|metadata|user|safety_identifier|prompt_cache_key|prompt_cache_options|stop|stop_sequences|logit_bias|audio|"
    "image|tool_choice|function_call|response_format|text|output_config|prediction|web_search_options|moderation|"
    "reasoning|conversation|previous_response_id|context_management|compaction|container|mcp_servers|diagnostics|"
    "fallbacks|fallback_credit_token|inference_geo|resumption|thread|betas|user_profile_id|workspace_id|storage_routing|"
    r"background_options|access_programs|prompt\.(id|version))\b.*"
)
BOOKKEEPING = r".*\.(id|call_id|tool_call_id|tool_use_id|status|signature|annotations|citations|logprobs)\b.*"
MEDIA = (
    r".*(<(image|image_url|input_image|computer_screenshot|input_audio|input_video_reference|file|input_file|base64)>|"
    r"\.(image_url|audio_url|encrypted_content|encrypted_stdout)\b|\.source<url>|<redacted_thinking>|"
    r"<image_generation_call>\.result).*"
)


@functools.cache
def fields_of(shape):
    return get_type_hints(shape)


def tags_of(shape):
    """The fields that tell an object's type."""
    hints = fields_of(shape)
    return {name: words[0] for name in ("type", "role") if (words := literals(hints.get(name)))}


def literals(shape):
    if typing.get_origin(shape) is typing.Literal:
        return list(typing.get_args(shape))
    return [word for member in typing.get_args(shape) for word in literals(member)]


def samples(shape, seen):
    """For each place in `shape` that takes free text: its path, and a value with TEXT there."""
    origin, members = typing.get_origin(shape), typing.get_args(shape)
    if shape is str or shape is object:
        yield "", TEXT
    elif is_typeddict(shape):
        tags = tags_of(shape)
        label = f"<{tags['type']}>" if "type" in tags else ""
        for name, member in fields_of(shape).items():
            if (shape, name) not in seen:  # some types contain themselves
                for path, value in samples(member, seen | {(shape, name)}):
                    yield f"{label}.{name}{path}", tags | {name: value}
    elif isinstance(origin, type) and issubclass(origin, collections.abc.Mapping):
        yield from ((path, {"key": value}) for path, value in samples(members[1], seen))
    elif isinstance(origin, type) and issubclass(origin, collections.abc.Iterable):
        yield from ((path, [value]) for path, value in samples(members[0], seen))
    elif origin is not typing.Literal:
        for member in members:
            yield from samples(member, seen)


@pytest.mark.parametrize("name", REQUESTS)
def test_every_field_that_holds_text_counts_in_full(name):
    module, _, request = name.rpartition(".")
    left_out, counted = [], 0
    for path, fields in samples(getattr(importlib.import_module(module), request), frozenset()):
        path, body = path.removeprefix("."), REQUESTS[name] | fields
        if re.fullmatch(SETTINGS, path) or re.fullmatch(BOOKKEEPING, path):
            continue
        prompt = prompt_of(body)
        counts_by_identity = re.fullmatch(MEDIA, path)
        found = prompt != prompt_of(with_other_text(body)) if counts_by_identity else TEXT in prompt
        counted += found
        left_out += [] if found else [path]
    assert counted and not left_out


def with_other_text(value):
    if isinstance(value, dict):
        return {name: with_other_text(member) for name, member in value.items()}
    if isinstance(value, list):
        return [with_other_text(member) for member in value]
    return TEXT.upper() if value == TEXT else value
