"""What is wrong with an answer. An error means the same whether it comes as a status, an event or a body."""

import time
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime

from radixlib import Worker
from radixlib.gateway import AnswerWatcher
from radixlib.gateway.verdicts import Verdict, verdict_of
from radixlib.serve._messages import JSON, Headers, HttpError, Reply, header
from radixlib.serve._requests.call import Call
from radixlib.serve._requests.routes import GENERATING_PATHS

MAX_RETRY_AFTER = 3600
NO_SUCH_ROUTE = (404, 405, 501)
NOT_AN_ANSWER = ("abort", "error")  # as reasons to stop, before any token


class AttemptError(Exception):
    """An attempt that gave no token. Its text is safe to log; `reply` is what the worker said, if anything."""

    def __init__(self, worker: Worker, verdict: Verdict, what: str, reply: Reply | None = None) -> None:
        super().__init__(what)
        self.worker, self.verdict, self.reply = worker, verdict, reply
        self.retry_after = None if reply is None else seconds_of(header(reply.headers, "retry-after"))


class UnknownModelError(AttemptError):
    pass


def refusal(worker: Worker, call: Call, status: int, headers: Headers, body: bytes) -> AttemptError:
    """For an answer with an error's status."""
    if status >= 400 and header(headers, "content-type").startswith("application/json"):
        return _judge(worker, call, f"it answered {status}", Reply(status, headers, body))
    own = HttpError(status if status >= 400 else 502, f"the worker answered {status}")
    return _judge(worker, call, f"it answered {status}", _reply_of(own, headers))


def check_first_events(worker: Worker, call: Call, headers: Headers, watcher: AnswerWatcher) -> None:
    """Raises `AttemptError` if an answer of status 200 has come to nothing, as far as `watcher` has read it."""
    if watcher.started:
        return
    if watcher.error is not None:
        reply = _reply_of(HttpError(watcher.error_status or 502, watcher.error), headers)
        raise _judge(worker, call, f"its answer was an error of code {watcher.error_status}", reply)
    if watcher.stop_reason in NOT_AN_ANSWER:
        raise AttemptError(worker, Verdict.BAD_ANSWER, "it aborted the request before any token")


def most_telling_reply(failures: Sequence[AttemptError]) -> Reply:
    """That the request is bad, else that the fleet is busy, else any worker's reply."""
    replies = [(failure.verdict, failure.reply) for failure in reversed(failures) if failure.reply is not None]
    unanswered = HttpError(502, f"no worker answered in {len(failures)} attempt(s); with the last, {failures[-1]}")
    verdict, reply = min(replies, key=lambda pair: pair[0], default=(Verdict.UNREACHABLE, unanswered.reply()))
    if verdict is not Verdict.BUSY and len({failure.worker for failure in failures}) > 1:
        # Or OpenAI's and Anthropic's clients would have all of them asked twice more.
        reply = reply._replace(headers=[*reply.headers, ("x-should-retry", "false")])
    return reply


def as_event(reply: Reply) -> bytes:
    """A whole reply, for a client whose stream has begun."""
    if reply.status < 400:
        return b"data: %b\n\n" % b" ".join(reply.body.splitlines())
    watcher = AnswerWatcher()
    watcher.feed(reply.body)
    watcher.close()
    return HttpError(reply.status, watcher.error or f"the worker answered {reply.status}").event()


def seconds_of(retry_after: str) -> float | None:
    with suppress(ValueError, OverflowError):
        seconds = (
            int(retry_after)
            if retry_after.isdecimal()
            else parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
        return min(max(seconds, 0), MAX_RETRY_AFTER)
    return None


def _judge(worker: Worker, call: Call, what: str, reply: Reply) -> AttemptError:
    if reply.status == 404 and call.stored_id and not _names_model(reply):
        return AttemptError(worker, Verdict.ELSEWHERE, what, reply)
    if reply.status == 404 and (_names_model(reply) or call.choice.adapter is not None):
        return UnknownModelError(worker, Verdict.LACKING, what, reply)
    lacks_route = reply.status in NO_SUCH_ROUTE and not (call.path in GENERATING_PATHS and call.path.startswith("/v1/"))
    return AttemptError(worker, Verdict.LACKING if lacks_route else verdict_of(reply.status), what, reply)


def _names_model(reply: Reply) -> bool:
    return b"the model " in reply.body[:1000].lower()


def _reply_of(error: HttpError, headers: Headers) -> Reply:
    """With the worker's own `Retry-After`, if any."""
    kept = [pair for pair in headers if pair[0].lower() == "retry-after"]
    return Reply(error.status, [JSON, *kept], error.body())
