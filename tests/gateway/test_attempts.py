"""What a failed attempt means for its worker, and for the next attempt."""

import pytest

from radixlib.gateway import report_error
from radixlib.gateway.retries import Failure, Retry, RetryPolicy
from radixlib.gateway.verdicts import Verdict
from tests.support.routing.fleets import fleet

POLICY = RetryPolicy(attempts=4, first_wait=1, wait_factor=2, longest_wait=3, jitter=0)
BUSY, BAD_ANSWER, ELSEWHERE = Verdict.BUSY, Verdict.BAD_ANSWER, Verdict.ELSEWHERE


@pytest.mark.parametrize(
    ("statuses", "may_retry", "refusals", "failures"),
    [([400, 413, 415, 422], False, 0, 0), ([429, 503], True, 1, 0), ([404, 500, None], True, 0, 1)],
)
def test_a_status_ends_a_route(statuses, may_retry, refusals, failures):
    for status in statuses:
        router = fleet(urls="ab")
        route = router.route("hi", worker="a")
        assert report_error(route, status) == may_retry
        router.route("hi", retry_of=route).release()
        stats = router.worker_stats()[0]
        assert (stats.load, stats.refusals, stats.failures) == (0, refusals, failures)


@pytest.mark.parametrize(
    ("failures", "retries"),
    [
        ([("a", BAD_ANSWER)], [Retry(None, ("a",))]),
        ([("a", BAD_ANSWER), ("b", BUSY)], [Retry(None, ("a", "b")), Retry(1, ("a",))]),
        ([("a", BUSY)] * 2, [Retry(None, ("a",)), Retry(2, ())]),
        ([("a", Verdict.UNREACHABLE)] * 3, [Retry(None, ("a",)), Retry(3, ())]),
        ([("a", BUSY)] * 4, []),
        ([("a", BUSY, 0.5)], [Retry(None, ("a",)), Retry(1, ())]),
        ([("a", BUSY, 30)], [Retry(None, ("a",))]),
        ([("a", BUSY), ("b", Verdict.BAD_REQUEST)], []),
        ([(url, ELSEWHERE) for url in "abcde"], [Retry(None, tuple("abcde"))]),
    ],
)
def test_an_untried_worker_comes_first_and_then_one_that_may_have_recovered(failures, retries):
    assert list(POLICY.retries([Failure(*failure) for failure in failures])) == retries
