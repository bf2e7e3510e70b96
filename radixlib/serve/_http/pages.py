"""Fetches the pages on which engines tell of their health, models and load."""

import aiohttp

from radixlib.serve._http.workers import IDLE_SECONDS
from radixlib.serve._messages import WorkerConnectionError


class PageClient:
    def __init__(self, key: str | None, timeout: float) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={} if key is None else {"Authorization": f"Bearer {key}"},
            timeout=aiohttp.ClientTimeout(total=timeout),
        )

    async def get(self, url: str) -> tuple[int, bytes]:
        try:
            async with self._session.get(url, allow_redirects=False) as reply:
                return reply.status, await reply.read()
        except (aiohttp.ClientError, OSError) as error:
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else None
            raise WorkerConnectionError(error, is_refusal=isinstance(cause, ConnectionRefusedError)) from None

    async def close(self) -> None:
        await self._session.close()
