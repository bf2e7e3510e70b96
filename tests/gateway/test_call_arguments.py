"""The prompt in a call's arguments, as the Ray Serve router finds it."""

from collections import namedtuple
from dataclasses import dataclass, make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from radixlib.gateway import prompt_of, route_arguments
from radixlib.gateway._call_arguments import route_arguments_of_call

PART = {"type": "text", "text": "Hello"}
BODY = {"model": "m", "messages": [{"role": "user", "content": [PART]}], "tools": None}


def prompt_of_call(arguments):
    return route_arguments_of_call(arguments)["prompt"]


@dataclass(slots=True)
class Message:
    role: str
    content: list


class Wrapper:
    @property
    def messages(self):
        return BODY["messages"]

    @property
    def costly(self):
        raise AssertionError


NESTED = [Message("user", [SimpleNamespace(**PART)])]


@pytest.mark.parametrize(
    "body",
    [
        BODY,
        SimpleNamespace(**BODY),
        namedtuple("Body", BODY)(**BODY),
        make_dataclass("Body", BODY)(**BODY),
        make_dataclass("Body", BODY, slots=True)(**BODY),
        SimpleNamespace(messages=NESTED, unrelated=b"bytes"),
        {"messages": NESTED},
        Wrapper(),
    ],
)
def test_a_body_reads_the_same_in_every_form(body):
    assert prompt_of_call([7.5, None, body]) == prompt_of(BODY) != ""


def test_token_ids_may_be_an_array_inside_an_object():
    assert prompt_of_call([SimpleNamespace(prompt=np.arange(3))]) == [0, 1, 2]


def test_a_plain_argument_goes_before_an_object():
    assert prompt_of_call([SimpleNamespace(text="a label"), "the prompt"]) == "the prompt"


def test_what_has_no_prompt_is_no_error():
    loop = SimpleNamespace()
    loop.messages = [loop]
    assert prompt_of_call([loop, object(), {"messages": 5}, b"bytes", np.zeros((2, 2)), SimpleNamespace]) == ""


def test_a_salt_and_an_image_count_as_in_any_body():
    image = {"type": "image_url", "image_url": {"url": "data:,1"}}
    body = {"messages": [{"role": "user", "content": [image]}], "cache_salt": "team"}
    found = route_arguments_of_call([SimpleNamespace(**body)], "sql")
    assert found == route_arguments(body, adapter="sql")
    assert (len(found["prompt"]) // 4 // 100, found["namespace"]) == (9, ("sql", "team"))


def test_only_a_body_that_asks_for_a_stream_is_streamed():
    bodies = [BODY, BODY | {"stream": False}, BODY | {"stream": None}, BODY | {"stream": True}]
    assert [route_arguments(body)["streamed"] for body in bodies] == [False, False, False, True]
