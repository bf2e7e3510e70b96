"""`radixlib serve` in front of three real llama.cpp servers, with the official clients: `make test-llama-cpp`."""

import asyncio
import os
import random
import subprocess

import aiohttp
import anthropic
import openai
import pytest

from tests.support.serve.mocks import in_fleet
from tests.support.serve.process import free_port, launch, spawn

CHATS, TURNS, CONTEXT = 7, 4, 2048
NOUNS = ["river", "market", "winter", "garden", "letter", "engine", "harbour", "forest", "station", "bridge", "tower"]
PATIENCE = 1800  # seconds for a whole test

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the completions route


class LlamaServer:
    def __init__(self, fleet):
        self.fleet, self.port = fleet, free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    async def start(self):
        flags = f"--host 127.0.0.1 --port {self.port} --offline -a smol -t 1 -np 1 -c {CONTEXT} -cram 200 --no-warmup"
        command = [os.environ["LLAMA_SERVER"], "-m", os.environ["LLAMA_MODEL"], *flags.split()]
        self.process = await spawn(self.fleet, *command, stderr=subprocess.DEVNULL)
        return self

    async def kill(self):
        self.process.kill()
        await self.process.wait()


class Chat:
    """A conversation about a list of words that is its own. It adds up the server's counts of its prompt tokens."""

    def __init__(self, client, seed):
        self.client, self.words = client, random.Random(seed)
        self.system, self.messages = f"{seed}. Remember these words: {self.some(40)}.", []
        self.cached = self.total = 0

    def some(self, count):
        return " ".join(self.words.choices(NOUNS, k=count))

    async def turn(self):
        self.messages.append({"role": "user", "content": f"Now add {self.some(5)}."})
        ask = self.ask_openai if isinstance(self.client, openai.AsyncOpenAI) else self.ask_anthropic
        text, cached, total = await ask({"model": "smol", "max_tokens": 3, "extra_body": {"temperature": 0}})
        assert text
        self.messages.append({"role": "assistant", "content": text})
        self.cached, self.total = self.cached + cached, self.total + total

    async def ask_openai(self, options):
        messages = [{"role": "system", "content": self.system}, *self.messages]
        async with self.client.chat.completions.stream(
            messages=messages, stream_options={"include_usage": True}, **options
        ) as stream:
            async for _ in stream:
                answer = stream.current_completion_snapshot
        usage = answer.usage
        return answer.choices[0].message.content, usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens

    async def ask_anthropic(self, options):
        async with self.client.messages.stream(system=self.system, messages=self.messages, **options) as stream:
            answer = await stream.get_final_message()
        cached = answer.usage.cache_read_input_tokens
        return answer.content[0].text, cached, cached + answer.usage.input_tokens


async def workers(fleet):
    return {row["url"]: row for row in (await fleet.get("/workers"))[1]["workers"]}


async def until_ready(fleet, count):
    while sum(row["state"] == "ready" for row in (await workers(fleet)).values()) < count:
        await asyncio.sleep(0.2)


async def serve(fleet, servers, *flags):
    """The chats of a new `radixlib serve`, which take turns in the two clients."""
    urls = [server.url for server in servers]
    await launch(fleet, *flags, "--health-check-timeout-secs", 60, "--worker-urls", *urls)
    await until_ready(fleet, len(servers))
    clients = [fleet.openai(), fleet.anthropic()]
    return [Chat(clients[number % 2], f"{number} {flags}") for number in range(CHATS)]


async def take_turn(chats):
    await asyncio.gather(*(chat.turn() for chat in chats))


@in_fleet(patience=PATIENCE)
async def test_the_servers_find_more_in_their_caches_than_under_round_robin(fleet):
    servers, shares = [await LlamaServer(fleet).start() for _ in range(3)], {}
    for policy in ("round_robin", "least_delay"):
        chats = await serve(fleet, servers, "--policy", policy)
        for _ in range(TURNS):
            await take_turn(chats)
        shares[policy] = sum(chat.cached for chat in chats) / sum(chat.total for chat in chats)
        rows = (await workers(fleet)).values()
        assert [(row["engine"], row["models"], row["capacity"]) for row in rows] == [
            ("llamacpp", ["smol"], CONTEXT)
        ] * 3
        assert all(row["routes"] and row["cached_tokens"] for row in rows)
    print("The servers' cached share:", ", ".join(f"{share:.1%} under {name}" for name, share in shares.items()))
    assert shares["least_delay"] >= 1.4 * shares["round_robin"]

    client = fleet.openai()
    assert (await client.completions.create(model="smol", prompt="One, two,", max_tokens=2)).choices[0].text
    events = await client.responses.create(model="smol", input="Hello", max_output_tokens=2, stream=True)
    assert [event.type async for event in events][-1] in ("response.completed", "response.incomplete")
    with pytest.raises(openai.BadRequestError, match="context"):
        await client.completions.create(model="smol", prompt="too long " * CONTEXT)


@in_fleet(patience=PATIENCE)
async def test_servers_that_are_killed_and_one_that_comes_back(fleet):
    servers = [await LlamaServer(fleet).start() for _ in range(3)]
    chats = await serve(fleet, servers)
    await take_turn(chats[:1])
    rows = await workers(fleet)
    servers.sort(key=lambda server: -rows[server.url]["routes"])  # the one that has the first chat comes first
    await take_turn(chats[1:])
    await servers[0].kill()
    await take_turn(chats)

    request = {"model": "smol", "messages": [{"role": "user", "content": "Tell a very long story."}], "stream": True}
    for create, error in [
        (fleet.anthropic().messages.create, anthropic.APIError),
        (fleet.openai().chat.completions.create, openai.APIError),
    ]:
        stream = await create(**request, max_tokens=1500, extra_body={"temperature": 0, "ignore_eos": True})
        rows = await workers(fleet)
        (busy,) = [server for server in servers if rows[server.url]["load"]]
        await busy.kill()
        with pytest.raises(error, match="broke off"):
            _ = [event async for event in stream]
        assert [(row["load"], row["pending_tokens"]) for row in (await workers(fleet)).values()] == [(0, 0)] * 3

    with pytest.raises(aiohttp.ClientResponseError, match=r"50[23]"):
        await fleet.post("/v1/completions", {"prompt": "Hello"}, raise_for_status=True)
    while (await fleet.get("/health"))[0] == 200:
        await asyncio.sleep(0.2)
    await servers[0].start()
    await until_ready(fleet, 1)
    before = (await workers(fleet))[servers[0].url]["matched_tokens"]
    await take_turn(chats[:1])
    assert (await workers(fleet))[servers[0].url]["matched_tokens"] == before
