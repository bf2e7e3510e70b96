from typing import Self, final

from radixlib._types import Namespace, Outcome, Tokens

@final
class Visit:
    """One request, as a `ReturnModel` saw it. Keep it with each prefix that the request was the last to use."""
    @property
    def number(self) -> int:
        """Requests count from 1."""
    @property
    def prompt_len(self) -> int:
        """Its tokens, in whole pages."""
    @property
    def known_len(self) -> int:
        """The tokens at its start that earlier requests had too. The rest is new, and often worth less."""

@final
class ReturnModel:
    """Learns which prefixes come back and when, and ranks them for eviction. It holds no pages.

    Lengths are in tokens, and count in whole pages of `page_size`. The same calls give the same ranks on every machine.
    """
    def __new__(cls, page_size: int = 1) -> Self: ...
    def observe(
        self, tokens: Tokens, namespace: Namespace = None, *, cached: int, held: int, prefixes: int = 0
    ) -> Visit:
        """Count a request once, when it is admitted, and return its `Visit`.

        `cached` of its tokens were found in the cache, which holds `held` tokens in `prefixes` nodes. A further sample
        of a prompt whose turn has not ended gets the first one's visit.
        """
    def end(self, visit: Visit, outcome: Outcome | None = None, *, answer_len: int | None = None) -> None:
        """The request's turn is over. The arguments are those of `Lease.release`."""
    def worth(self, visit: Visit, length: int) -> float:
        """The hits for each further request that the last page of the visit's first `length` tokens promises now."""
    def rank(self, visit: Visit, length: int, stalest_worth: float) -> float:
        """A number for the same prefix, by which to evict: the lowest first, and equals in the order of LRU.

        `stalest_worth` is the `worth` of the prefix that LRU would evict. Only what is clearly worth less goes before
        it, so thin evidence gives plain LRU. In a scan, what was used only once goes before all that.
        """
    @property
    def gain_tokens(self) -> int:
        """An estimate of the tokens that were hit beyond what LRU would have had in the same room."""
