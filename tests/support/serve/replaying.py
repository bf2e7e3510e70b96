"""A mock engine that says only what a real one has said."""

from aiohttp import web

from tests.support.serve.mocks import Engine, Seen
from tests.support.serve.recording import recorded


class Replaying(Engine):
    """It answers each POST with the exchange that `says` names, and each GET with the page as it was in `state`."""

    def __init__(self, engine, says):
        super().__init__()
        self.exchanges, self.says, self.state = recorded(engine), says, None

    async def handle(self, request):
        if request.method == "POST":
            self.seen.append(Seen(request.path_qs, request.headers, await request.json()))
            exchange = self.exchanges[self.says]
        else:
            exchange = self.exchanges.get(f"{request.path_qs}, {self.state}") or self.exchanges.get(request.path_qs)
        if exchange is None:
            return web.Response(status=404)
        return web.Response(status=exchange["status"], text=exchange["body"], content_type=exchange["type"] or None)


async def replay(fleet, engine, *sayings, flags="--policy round_robin"):
    """Starts the server in front of one mock for each saying."""
    for says in sayings:
        await fleet.add(kind=lambda *_, says=says: Replaying(engine, says))
    await fleet.start(flags=flags)
