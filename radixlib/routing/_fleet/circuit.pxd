from libc.stdint cimport int64_t


cdef enum Circuit:
    CLOSED
    OPEN
    HALF_OPEN


cdef enum Outcome:
    SUCCEEDED
    FAILED
    UNKNOWN


cdef struct BreakerRule:
    int64_t failure_threshold  # 0: the circuit never opens
    int64_t success_threshold
    int64_t trials             # open routes that a half-open circuit admits
    double timeout


cdef struct Breaker:
    Circuit circuit
    int64_t epoch   # counts changes of `circuit`; only routes from the current epoch are evidence
    int64_t streak  # of failures while closed, of successes while half open
    int64_t trials  # open routes of this epoch
    double half_opens_at


cdef inline void shift(Breaker* breaker, Circuit circuit) noexcept:
    breaker.circuit, breaker.streak, breaker.trials = circuit, 0, 0
    breaker.epoch += 1


cdef inline bint breaker_admits(const Breaker* breaker, const BreakerRule* rule) noexcept:
    return breaker.circuit == CLOSED or (breaker.circuit == HALF_OPEN and breaker.trials < rule.trials)


cdef inline void breaker_wake(Breaker* breaker, double now) noexcept:
    if breaker.circuit == OPEN and now >= breaker.half_opens_at:
        shift(breaker, HALF_OPEN)


cdef inline int64_t breaker_begin(Breaker* breaker) noexcept:
    breaker.trials += 1
    return breaker.epoch


cdef inline void breaker_end(Breaker* breaker, int64_t epoch) noexcept:
    breaker.trials -= epoch == breaker.epoch


cdef inline void breaker_judge(
    Breaker* breaker, const BreakerRule* rule, int64_t epoch, Outcome outcome, double now
) noexcept:
    if epoch != breaker.epoch:
        return
    if outcome == FAILED and rule.failure_threshold:
        breaker.streak += 1
        if breaker.circuit == HALF_OPEN or breaker.streak >= rule.failure_threshold:
            shift(breaker, OPEN)
            breaker.half_opens_at = now + rule.timeout
    elif outcome == SUCCEEDED and breaker.circuit == CLOSED:
        breaker.streak = 0
    elif outcome == SUCCEEDED:
        breaker.streak += 1
        if breaker.streak >= rule.success_threshold:
            shift(breaker, CLOSED)
