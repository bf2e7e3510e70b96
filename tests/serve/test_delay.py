import asyncio

import pytest

from radixlib.serve._delay import Delay, Timeout


def test_calls_come_in_order_past_one_that_raises_and_cancelled_ones_never():
    async def run():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: made.append(type(context["exception"])))
        delay, done = Delay(0.01), asyncio.Event()
        first, cancelled = lambda: made.append("first"), lambda: made.append("cancelled")
        for call in cancelled, first, lambda: 1 / 0:
            delay.start(call)
        delay.cancel(cancelled)
        await asyncio.sleep(0.005)
        delay.start(done.set)
        await done.wait()

    made = []
    asyncio.run(asyncio.wait_for(run(), 30))
    assert made == ["first", ZeroDivisionError]


def test_a_timeout_raises_its_own_error_and_leaves_another_cancellation_alone():
    async def wait(delay):
        with Timeout(delay):
            await asyncio.Event().wait()

    async def run():
        with pytest.raises(TimeoutError):
            await wait(Delay(0.001))
        assert asyncio.current_task().cancelling() == 0
        task = asyncio.create_task(wait(Delay(100)))
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(run())
