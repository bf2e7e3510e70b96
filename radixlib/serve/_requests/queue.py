"""A `RouteQueue` on the event loop."""

import asyncio
from typing import Any

from radixlib import FairShare, Route, RouteQueue, Router, Ticket
from radixlib.serve._requests.call import Call
from radixlib.serve.options import Options


class WaitingLine:
    """A request takes one of `--max-concurrent-requests` places only once it is sent."""

    def __init__(self, router: Router, options: Options) -> None:
        self._places = FairShare(options.max_concurrent_requests) if options.max_concurrent_requests else None
        self._queue = RouteQueue(router, max_length=options.queue_size, places=self._places)
        self._options, self._is_woken = options, False
        self._timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._queue)

    def join(self, call: Call, prompt: Any, **wanted: Any) -> Ticket:
        """With the arguments of `Router.route`. Raises `CapacityError` if the queue is full."""
        max_wait = max(self._options.longest_wait(call.is_streamed) - (call.record.queue_wait or 0), 0)
        return self._queue.put(prompt, **wanted, tenant=call.record.tenant, max_wait=max_wait, tag=asyncio.Event())

    async def route_of(self, call: Call, ticket: Ticket) -> Route:
        try:
            self.wake()
            await ticket.tag.wait()
        except BaseException:
            ticket.cancel()
            self.wake()
            raise
        finally:
            call.has_place = ticket.route is not None
        if ticket.route is None:
            raise ticket.error or AssertionError("a ticket leaves the queue with a route or an error")
        return ticket.route

    def give_up_place(self, call: Call) -> None:
        if call.has_place and self._places is not None:
            self._places.add(call.record.tenant, -1)
            self.wake()
        call.has_place = False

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
