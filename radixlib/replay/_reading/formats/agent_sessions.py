"""kv-cache-tester's coding agents, as WEKA and AgentX publish them: one session a row, with its subagents inside."""

import math
from collections.abc import Iterator

from radixlib.replay import limits
from radixlib.replay._reading import fields
from radixlib.replay._reading.fields import Row, Time, blaming_item, objects_in, required, time_number, whole_number
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Blocks, Request

_ROUNDING = 1.0  # seconds: some writers round a request's time, but not its subagent's


class AgentSessions(Format):
    name = "agent sessions"
    block_size = 64
    states_block_size = True

    def __init__(self) -> None:
        self._sessions = 0

    @staticmethod
    def recognises(row: Row) -> bool:
        return isinstance(row.get("requests"), list) and "hash_ids" not in row

    def requests(self, row: Row) -> Iterator[Request]:
        self._sessions += 1
        return self._requests_of(row, 0, 0 if row.get("hash_id_scope") == "global" else self._sessions)

    def _requests_of(self, agent: Row, start: float, scope: int) -> Iterator[Request]:
        entries = objects_in(agent, "requests")
        others_restart = any(_restarts_clock(entry) for entry in entries if _is_subagent(entry))
        for number, entry in enumerate(entries, 1):
            with blaming_item("request", number):
                time = start + time_number("t", required(entry, "t"))
                if _is_subagent(entry):
                    restarts = _restarts_clock(entry)
                    restarts = others_restart if restarts is None else restarts
                    yield from self._requests_of(entry, time if restarts else start, scope)
                    continue
                input_length, output_length = (whole_number(name, required(entry, name)) for name in ("in", "out"))
                pause = fields.to_number(entry.get("think_time"))
                yield Request(
                    Time(time, fields.NUMBER, "t"),
                    Blocks(input_length, fields.block_ids(required(entry, "hash_ids"))),
                    output_length,
                    scope=scope,
                    session=self._sessions,
                    think_time=pause if pause is not None and 0 <= pause <= limits.MAX_TIME else math.nan,
                    outcome=fields.outcome_of(entry.get("stop")),
                )


def _is_subagent(entry: Row) -> bool:
    return entry.get("type") == "subagent" or ("requests" in entry and "hash_ids" not in entry)


def _restarts_clock(subagent: Row) -> bool | None:
    """Whether its requests count their time from its own start, or from the session's. None if either could be.

    Corpora differ, and do not say. But no request comes before its subagent starts, and the first comes soon after.
    """
    entries = subagent.get("requests")
    times = [_time_or_none(entry) for entry in entries] if isinstance(entries, list) else []
    first, start = min((time for time in times if time is not None), default=None), _time_or_none(subagent)
    if first is None or start is None:
        return None
    if abs(first - start) <= min(_ROUNDING, start / 2):
        return False if start else None
    return True if first < start else None


def _time_or_none(entry: object) -> float | None:
    time = fields.to_number(entry.get("t")) if isinstance(entry, dict) else None
    return time if time is not None and 0 <= time <= limits.MAX_TIME else None
