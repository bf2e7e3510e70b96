"""How a request's turn ended, which an eviction order may learn from."""

from radixlib._core.arguments cimport brief, check_int
from radixlib.cache._store.store cimport END_OF_CONVERSATION, END_OF_TURN, TOOL_CALL, UNKNOWN_OUTCOME


cdef dict OUTCOMES = {"tool_call": TOOL_CALL, "end_of_turn": END_OF_TURN, "end_of_conversation": END_OF_CONVERSATION}


cdef Ending read_ending(object outcome, object answer_len, bint finished) except *:
    cdef Ending ending = Ending(finished, UNKNOWN_OUTCOME, -1)
    if outcome is not None:
        if not isinstance(outcome, str):
            raise TypeError(f"outcome must be a str or None, not {brief(outcome)}")
        if outcome not in OUTCOMES:
            raise ValueError(f"outcome must be one of {', '.join(OUTCOMES)} or None, not {brief(outcome)}")
        ending.outcome = OUTCOMES[outcome]
    if answer_len is not None:
        ending.answer_len = check_int(answer_len, "answer_len")
    return ending
