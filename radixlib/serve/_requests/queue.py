"""A `RouteQueue` on the event loop."""

import asyncio
from typing import Any

from radixlib import Route, RouteQueue, Ticket


class WaitingLine:
    def __init__(self, queue: RouteQueue) -> None:
        self._queue = queue
        self._is_woken = False
        self._timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._queue)

    def join(self, prompt: Any, **wanted: Any) -> Ticket:
        """With the arguments of `Router.route`. Raises `CapacityError` if the queue is full."""
        return self._queue.put(prompt, **wanted, tag=asyncio.Event())

    async def route_of(self, ticket: Ticket) -> Route:
        try:
            self.wake()
            await ticket.tag.wait()
        except BaseException:
            ticket.cancel()
            self.wake()
            raise
        if ticket.route is None:
            raise ticket.error or AssertionError("a ticket leaves the queue with a route or an error")
        return ticket.route

    def wake(self) -> None:
        """A worker may have room now. All the wakes of one pass of the loop share a poll."""
        if len(self._queue) and not self._is_woken:
            self._is_woken = True
            asyncio.get_running_loop().call_soon(self._poll)

    def _poll(self) -> None:
        self._is_woken = False
        if self._timer is not None:
            self._timer.cancel()
        for ticket in self._queue.poll():
            ticket.tag.set()
        if (seconds := self._queue.poll_after) is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self.wake)
