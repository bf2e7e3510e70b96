from types import TracebackType
from typing import Literal, NoReturn, Self, final

from radixlib.routing._fleet.guard import Deferred
from radixlib.routing._fleet.worker import Worker

@final
class Route(Deferred):
    """One request's claim on `worker`, which reads the prompt, and on `decode_worker`, which writes the answer.

    The two are the same worker unless the pools are split. Use it in a `with` block, or end it with `release`, `fail`,
    `suspect`, `busy` or `cancel`: the first of them counts, and the rest do nothing. A route that is dropped gives
    its load back too.

    Send `session_id` to `worker`, so that its KV events tell which blocks this text became. It is None
    unless the prompt is a text of at least a block, and the worker's events are followed.
    """
    def __reduce__(self) -> NoReturn: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...
    def __del__(self) -> None: ...
    @property
    def worker(self) -> Worker: ...
    @property
    def decode_worker(self) -> Worker: ...
    @property
    def session_id(self) -> str | None: ...
    @property
    def num_tokens(self) -> int:
        """The prompt's length in tokens; an estimate for text."""
    @property
    def matched_tokens(self) -> int:
        """How many of them the router expected `worker` to have cached."""
    @property
    def expected_delay(self) -> float | None:
        """The seconds from `route()` to the first token, as predicted then. None if the policy has no estimate."""
    @property
    def delay(self) -> float | None:
        """The seconds from `route()` to `first_token()`, or None before that."""
    @property
    def cached_tokens(self) -> int | None:
        """The engine's own count of cached tokens, as `first_token` or `release` gave it, or None."""
    @property
    def state(self) -> Literal["open", "released", "failed", "suspected", "cancelled", "abandoned"]:
        """ "open", "released", "failed", "suspected", "cancelled" (also by `busy`) or "abandoned".

        A route is abandoned if it was dropped, or its `with` block was left by an exception.
        """
    def first_token(self, cached_tokens: int | None = None, *, prompt_tokens: int | None = None) -> None:
        """The prefill is done. The arguments are the engine's own counts, if known. Only the first call counts.

        From `prompt_tokens`, the router learns how many characters make a token.
        """
    def release(self, cached_tokens: int | None = None, *, prompt_tokens: int | None = None) -> None:
        """The request was answered. The arguments are for engines that give their counts only at the end."""
    def fail(self, worker: Worker | str | None = None) -> None:
        """Blame `worker` (a worker of this route or its URL; by default `self.worker`), and release.

        Before the first token, this also takes back what the route added to the index.
        """
    def suspect(self, worker: Worker | str | None = None) -> None:
        """Like `fail`, for an error that may be the request's own fault.

        The worker is blamed only if a route made with `retry_of=self`, or a retry of that one, is answered.
        """
    def busy(self, retry_after: float | None = None, worker: Worker | str | None = None) -> None:
        """The worker said "not now". This ends the route as `cancel` does, and the worker is passed over for a while.

        The pause grows while it keeps refusing, and is at least `retry_after` seconds, of which a minute is honoured.
        `worker` is as for `fail`.
        """
    def cancel(self) -> None:
        """The request was never sent: release, blame nobody, and take back what the route added to the index."""
