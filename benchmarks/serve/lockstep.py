"""One thread that plays a proxy's clients and its workers, so that it decides what the proxy finds when it wakes."""

import json
import selectors
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import httptools

from tests.support.serve.mocks import http_chunk
from tests.support.serve.routers import sglang_pages

PATH = "/v1/chat/completions"
PATIENCE = 60  # seconds
PAGES = {"/health": {}, **sglang_pages()}


def chat_chunk(delta: dict, reason: str | None = None) -> bytes:
    """As vLLM writes it."""
    head = {"id": f"chatcmpl-{0:032}", "object": "chat.completion.chunk", "created": 1_700_000_000, "model": "m"}
    choices = [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}]
    return http_chunk(f"data: {json.dumps(head | {'choices': choices}, separators=(',', ':'))}\n\n".encode())


TOKEN = chat_chunk({"content": " token"})
FIRST_WRITE = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
FIRST_WRITE += chat_chunk({"role": "assistant", "content": ""}) + TOKEN
LAST_WRITE = chat_chunk({}, "stop") + http_chunk(b"data: [DONE]\n\n") + http_chunk(b"")


def chat_request(texts: Sequence[str]) -> bytes:
    messages = [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]
    body = json.dumps({"model": "m", "messages": messages, "stream": True}, ensure_ascii=False).encode()
    fields = ["Host: proxy", "Accept: */*", "User-Agent: benchmark", "Content-Type: application/json"]
    return "\r\n".join([f"POST {PATH} HTTP/1.1", *fields, f"Content-Length: {len(body)}", "", ""]).encode() + body


def without_delay(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(PATIENCE)
    return connection


class Incoming:
    """A proxy's connection to a worker. It answers for pages, and hands each chat to `workers`."""

    def __init__(self, connection: socket.socket, workers: "Workers") -> None:
        self.connection, self.workers, self.parser = connection, workers, httptools.HttpRequestParser(self)
        self.address, self.path, self.start = "{}:{}".format(*connection.getsockname()), "", b""

    def read(self) -> bool:
        with suppress(ConnectionError, httptools.HttpParserError, httptools.HttpParserUpgrade):  # gateways try gRPC too
            self.parser.feed_data(data := self.connection.recv(2**17))
            return bool(data)
        return False

    def on_url(self, target: bytes) -> None:
        self.path, self.start = target.decode().partition("?")[0], b""

    def on_body(self, piece: bytes) -> None:
        self.start = self.start or piece[:200]

    def on_message_complete(self) -> None:
        if self.path == PATH:
            self.workers.chats.append(self.connection)
            return self.workers.begin_chat(self.address, self.start)
        page = self.workers.page(self.address, self.path)
        status, body = 404 if page is None else 200, json.dumps(page or {})
        head = f"HTTP/1.1 {status} \r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        self.connection.sendall((head + body).encode())


class Workers(ExitStack):
    """They work only inside `serve`."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.selector = self.enter_context(selectors.DefaultSelector())
        self.chats: list[socket.socket] = []
        listeners = [socket.create_server(("127.0.0.1", 0), backlog=1024) for _ in range(count)]
        for listener in listeners:
            self.selector.register(self.enter_context(listener), selectors.EVENT_READ)
        self.addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]

    def page(self, address: str, path: str) -> object:
        return PAGES.get(path)

    def begin_chat(self, address: str, start: bytes) -> None:
        """`start` is that of its body."""

    def serve(self, seconds: float, chats: float = 1) -> None:
        """For so long, or until so many chats wait for their answers."""
        end = time.monotonic() + seconds
        while len(self.chats) < chats and (left := end - time.monotonic()) > 0:
            for key, _ in self.selector.select(left):
                if key.data is None:
                    connection = self.enter_context(without_delay(key.fileobj.accept()[0]))
                    self.selector.register(connection, selectors.EVENT_READ, Incoming(connection, self))
                elif not key.data.read():
                    self.selector.unregister(key.fileobj).fileobj.close()

    def begin(self, clients: Sequence[socket.socket], requests: Sequence[bytes]) -> list[socket.socket]:
        """Each request gets as far as its first token. Returns the workers' sockets, in any order."""
        for client, request in zip(clients, requests, strict=True):
            client.sendall(request)
        self.serve(PATIENCE, len(clients))
        answers, self.chats[:] = self.chats[:], []
        for client in send_all(answers, FIRST_WRITE, clients):
            read_token(client)
        return answers


def send_all(
    answers: Sequence[socket.socket], data: bytes, clients: Sequence[socket.socket]
) -> Sequence[socket.socket]:
    if len(answers) != len(clients):
        raise RuntimeError(f"{len(answers)} of {len(clients)} requests reached a worker")
    for answer in answers:
        answer.sendall(data)
    return clients


def read_through(client: socket.socket, word: bytes, end: bytes) -> None:
    received = b""
    while not (word in received and received.endswith(end)):
        received += (more := client.recv(2**12))
        if not more:
            raise RuntimeError(f"the proxy hung up after {received[-200:]!r}")


def read_token(client: socket.socket) -> None:
    read_through(client, b" token", b"\n\n\r\n")


def next_tokens(clients: Sequence[socket.socket], answers: Sequence[socket.socket]) -> None:
    for client in send_all(answers, TOKEN, clients):
        read_token(client)


def finish(clients: Sequence[socket.socket], answers: Sequence[socket.socket]) -> None:
    for client in send_all(answers, LAST_WRITE, clients):
        read_through(client, b"[DONE]", b"\r\n0\r\n\r\n")
