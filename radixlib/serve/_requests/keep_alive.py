"""Keeps a stream's connection from looking idle while its first token is held back."""

import asyncio
from contextlib import suppress

from radixlib.serve._delay import Delay
from radixlib.serve._messages import EVENT_STREAM
from radixlib.serve._requests.wire import Client

INTERVAL = 5  # seconds. An error that comes sooner still has its status.
COMMENT = b": keep-alive\n\n"


class KeepAlive:
    """Starts the client's stream, and sends comments until `stop`. They commit nothing, so a retry is still unseen."""

    def __init__(self, client: Client, first_comment: Delay) -> None:
        self._client, self._first_comment = client, first_comment
        self._sending: asyncio.Task[None] | None = None
        first_comment.start(self._begin)

    def stop(self) -> None:
        self._first_comment.cancel(self._begin)
        if self._sending is not None:
            self._sending.cancel()

    def _begin(self) -> None:
        self._sending = asyncio.create_task(self._send())

    async def _send(self) -> None:
        with suppress(ConnectionError):
            await self._client.start_stream([("Content-Type", EVENT_STREAM), ("Cache-Control", "no-cache")])
            while True:
                await self._client.write(COMMENT)
                await asyncio.sleep(INTERVAL)
