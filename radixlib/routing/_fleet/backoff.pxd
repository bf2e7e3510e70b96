from libc.stdint cimport int64_t


cdef enum Trouble:
    NO_TROUBLE
    BUSY          # it refuses requests
    UNRESPONSIVE  # its routes keep ending with no answer


# Why a worker is passed over, and until when. Unlike an open circuit, this yields when there is nobody else.
cdef struct Backoff:
    Trouble trouble  # lasts until it answers a route that it was sent afterwards
    bint is_paused
    double pause     # the latest, in seconds
    double resumes_at
    int64_t stamp    # the pool's count of routes when the latest pause began
    int64_t strikes  # since its latest answer
    int64_t answers_at_strike  # the pool's count of answers at its latest strike


# A pause doubles each time, up to half a minute. It starts longer where each try costs a client its wait.
cdef inline void backoff_pause(Backoff* backoff, Trouble trouble, int64_t stamp, double now) noexcept:
    cdef double shortest = 0.5 if trouble == BUSY else 4.0
    backoff.pause = shortest if backoff.trouble == NO_TROUBLE else min(max(2 * backoff.pause, shortest), 30.0)
    backoff.trouble, backoff.stamp = trouble, stamp
    backoff_extend(backoff, now + backoff.pause)


cdef inline void backoff_extend(Backoff* backoff, double until) noexcept:
    backoff.resumes_at = max(backoff.resumes_at, until) if backoff.is_paused else until
    backoff.is_paused = True


cdef inline void backoff_wake(Backoff* backoff, double now) noexcept:
    if now >= backoff.resumes_at:
        backoff.is_paused = False


# `stamp` is the route's.
cdef inline void backoff_answered(Backoff* backoff, int64_t stamp) noexcept:
    backoff.strikes = 0
    if backoff.trouble == UNRESPONSIVE:
        backoff.trouble, backoff.is_paused = NO_TROUBLE, False
    elif stamp > backoff.stamp:  # a full worker goes on answering what it had accepted
        backoff.trouble = NO_TROUBLE
