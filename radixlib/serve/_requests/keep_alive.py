"""Keeps a stream's connection from looking idle while its first token is held back."""

import asyncio
from contextlib import suppress

from radixlib.serve._messages import EVENT_STREAM
from radixlib.serve._requests.wire import Client

INTERVAL = 5  # seconds. An error that comes sooner still has its status.
COMMENT = b": keep-alive\n\n"


class KeepAlive:
    """Starts the client's stream, and sends comments until `stop`. They commit nothing, so a retry is still unseen."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._pending: asyncio.TimerHandle | asyncio.Task[None] = asyncio.get_running_loop().call_later(
            INTERVAL, self._begin
        )

    def stop(self) -> None:
        self._pending.cancel()

    def _begin(self) -> None:
        self._pending = asyncio.create_task(self._send())

    async def _send(self) -> None:
        with suppress(ConnectionError):
            await self._client.start_stream([("Content-Type", EVENT_STREAM), ("Cache-Control", "no-cache")])
            while True:
                await self._client.write(COMMENT)
                await asyncio.sleep(INTERVAL)
