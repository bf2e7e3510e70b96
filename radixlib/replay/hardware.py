"""How fast a simulated worker is."""

import math
from dataclasses import dataclass

from radixlib.replay.checks import check_count, check_real

_SLOWEST = 1e-3


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The speeds of every simulated worker. The defaults are round figures, not those of any one GPU or model."""

    prefill_rate: float = 10_000
    """Uncached prompt tokens computed per second."""
    decode_rate: float = 60
    """Tokens per second of a request that decodes alone. `math.inf` leaves decoding out: it takes no time or memory."""
    batch_slowdown: float = 0.02
    """Each further request in a decode batch makes a step longer by this fraction of a lone request's step."""
    prefill_chunk: int = 2048
    """Prompt tokens computed between two decode steps, on a worker that does both."""
    transfer_rate: float = 100_000
    """Tokens of KV per second that one request moves from its prefill worker to its decode worker."""

    def __post_init__(self) -> None:
        check_real("prefill_rate", self.prefill_rate, _SLOWEST, 1e12)
        check_real("decode_rate", self.decode_rate, _SLOWEST, math.inf)
        check_real("batch_slowdown", self.batch_slowdown, 0, 1000)
        check_count("prefill_chunk", self.prefill_chunk, 1)
        check_real("transfer_rate", self.transfer_rate, _SLOWEST, math.inf)
