# The quotient of two sums over recent requests, in which older ones fade.

cdef enum:
    REMEMBERED_REQUESTS = 256


cdef struct Fading:
    double numerator
    double denominator


cdef inline void fading_add(Fading* sums, double numerator, double denominator) noexcept:
    sums.numerator += numerator - sums.numerator / REMEMBERED_REQUESTS
    sums.denominator += denominator - sums.denominator / REMEMBERED_REQUESTS


cdef inline double fading_value(const Fading* sums) noexcept:
    return sums.numerator / sums.denominator
