# The quotient of two sums over recent requests, in which older ones fade.

cdef enum:
    REMEMBERED_REQUESTS = 256
    HEAVIEST_PROMPT = 32768  # tokens


cdef struct Fading:
    double numerator
    double denominator


cdef inline void fading_add(Fading* sums, double numerator, double denominator) noexcept:
    sums.numerator += numerator - sums.numerator / REMEMBERED_REQUESTS
    sums.denominator += denominator - sums.denominator / REMEMBERED_REQUESTS


cdef inline double fading_value(const Fading* sums) noexcept:
    return sums.numerator / sums.denominator


cdef inline void fading_add_text(Fading* chars_per_token, double length, double tokens) noexcept:
    """One odd prompt, such as megabytes that its engine ignores, must not move the figure far for everybody."""
    cdef double usual = fading_value(chars_per_token), weight = min(tokens, <double>HEAVIEST_PROMPT)
    fading_add(chars_per_token, weight * max(usual / 4, min(length / tokens, 4 * usual)), weight)
