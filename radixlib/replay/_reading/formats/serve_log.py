"""The request log of `radixlib serve`."""

import base64
import itertools
from array import array
from collections.abc import Collection, Iterator

import numpy as np

from radixlib.replay import limits
from radixlib.replay._reading import fields
from radixlib.replay._reading.fields import Row, first_present, required, whole_number
from radixlib.replay._reading.formats.base import Format
from radixlib.replay._reading.request import Blocks, Request
from radixlib.replay._reading.request_logs import CHARS_PER_TOKEN
from radixlib.replay._reading.sources import LOG_MARK, TORN_LINE

VERSION = 1


class ServeLog(Format):
    name = "radixlib log"
    block_size = 32
    states_block_size = True

    def __init__(self) -> None:
        self._spans: dict[str, tuple[float, float]] = {}  # the first and last time of each secret

    @staticmethod
    def recognises(row: Row) -> bool:
        return LOG_MARK in row

    def requests(self, row: Row) -> Iterator[Request]:
        if LOG_MARK not in row:
            raise fields.OtherFormatError(f"{LOG_MARK!r} is missing")
        if row is TORN_LINE:
            self.skipped["that were cut short"] += 1
        elif whole_number(LOG_MARK, row[LOG_MARK], 1) > VERSION:
            raise ValueError(f"the log has format {row[LOG_MARK]}, and this radixlib reads up to {VERSION}; upgrade it")
        elif "dropped" in row:
            self.skipped["that the server could not write"] += whole_number("dropped", row["dropped"], 0, 2**62)
        elif whole_number("status", required(row, "status")) != 200 and row.get("first_token") is None:
            self.skipped["that got no answer"] += 1
        elif row.get("blocks") is None:
            self.skipped["that have no prompt"] += 1
        else:
            yield self._request(row)

    def finish(self) -> Collection[int]:
        for (_, end), (start, _) in itertools.pairwise(sorted(self._spans.values())):
            if start < end:
                raise ValueError(
                    "servers with different secrets wrote at the same time, so what their prompts share is lost; "
                    "give all the same RADIXLIB_LOG_SECRET, or read each one's log alone"
                )
        return ()

    def _request(self, row: Row) -> Request:
        time, secret = fields.time_of(row, ("time",)), str(row.get("secret_id"))
        first, last = self._spans.get(secret, (time.value, time.value))
        self._spans[secret] = min(first, time.value), max(last, time.value)
        try:
            ids = array("Q", np.frombuffer(base64.b64decode(row["blocks"], validate=True), "<u4").astype("Q").tobytes())
        except (TypeError, ValueError):
            raise ValueError(
                f"'blocks' must be ids of four bytes in base64, not {fields.show(row['blocks'])}"
            ) from None
        length = stated = _count(row, "predicted_tokens")
        if row.get("characters") is not None:
            length = whole_number("characters", row["characters"], 0, 2**40) // CHARS_PER_TOKEN
            stated = _count(row, "prompt_tokens", "predicted_tokens")
        if length > limits.MAX_TOKENS:
            raise ValueError(f"the prompt has {length:,} tokens, above the limit of {limits.MAX_TOKENS:,}")
        request = Request(
            time,
            Blocks(length, ids),
            _count(row, "output_tokens", "estimated_output_tokens"),
            stated_length=stated,
            session=fields.session_of(row, ("session",)),
            is_scope=True,
            tenant=fields.session_of(row, ("tenant",)),
            outcome=fields.outcome_of(row.get("stop_reason")),
            names=(str(row["response"]),) if row.get("response") else (),
        )
        if row.get("previous_response"):
            request.follows, request.is_increment = str(row["previous_response"]), True
            request.states_whole_length = row.get("prompt_tokens") is not None
        return request


def _count(row: Row, *names: str) -> int:
    return whole_number(name, row[name]) if (name := first_present(row, names)) else 0
