"""The options of the circuit breaker."""

from dataclasses import dataclass

from radixlib._core.arguments import check_int, check_number


@dataclass(frozen=True, kw_only=True, slots=True)
class CircuitBreaker:
    """When a router stops trusting a worker, and when it tries it again.

    `failure_threshold` failures in a row open the circuit. After `timeout` seconds it is half open, and admits `trials`
    routes at a time. Then `success_threshold` successes close it, and one failure opens it again.
    """

    failure_threshold: int = 10
    success_threshold: int = 3
    timeout: float = 60
    trials: int = 1

    def __post_init__(self) -> None:
        check_int(self.failure_threshold, "failure_threshold", 1)
        check_int(self.success_threshold, "success_threshold", 1)
        check_number(self.timeout, "timeout")
        check_int(self.trials, "trials", 1)
