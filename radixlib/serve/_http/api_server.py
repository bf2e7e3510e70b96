"""Asks Kubernetes' API server about Pods, with a service account."""

import os
import ssl
from collections.abc import AsyncGenerator, Mapping
from pathlib import Path

import aiohttp
from yarl import URL

from radixlib import ConfigError

ADVICE = {401: "; it refuses the token", 403: "; the service account must be allowed to list and watch Pods"}


class ApiServer:
    """`namespace` is by default the account's own."""

    def __init__(self, account: Path, namespace: str | None) -> None:
        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}", "") for part in ("HOST", "PORT"))
        if not (host and port.isdecimal() and int(port) < 2**16):
            raise ConfigError("--service-discovery needs KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT")
        self._account = account
        try:
            self._read("token")
            self._tls = ssl.create_default_context(cadata=self._read("ca.crt"))
            namespace = namespace or self._read("namespace")
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read the service account in {account}: {error}") from None
        self._url = URL.build(scheme="https", host=host, port=int(port)) / "api/v1/namespaces" / namespace / "pods"

    async def get_pods(self, query: Mapping[str, str], seconds: float) -> AsyncGenerator[bytes, None]:
        """The body as it comes. Raises `OSError` or `ValueError`."""
        headers = {"Authorization": f"Bearer {self._read('token')}"}  # Kubernetes renews it
        try:
            async with (
                aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(seconds)) as session,
                session.get(self._url, params=query, ssl=self._tls, allow_redirects=False) as reply,
            ):
                if reply.status != 200:
                    raise ConnectionError(f"the API server answered {reply.status}{ADVICE.get(reply.status, '')}")
                async for chunk in reply.content.iter_any():
                    yield chunk
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionError(f"the connection failed ({type(error).__name__})") from None

    def _read(self, name: str) -> str:
        return (self._account / name).read_text("ascii").strip()
