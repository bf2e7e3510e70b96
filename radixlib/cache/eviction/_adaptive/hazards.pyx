"""The statistics behind `adaptive`: a proportional-hazards model of when prefixes come back.

It uses only the four basic operations, so that every machine computes the same victims.
"""

cimport cython
from libc.string cimport memset


# Estimates lean on one another where evidence is thin: a kind's own curve on its pool's times its factor, a kind's
# factor on its group's, and an age on the one before. Each prior is the number of hits that it weighs as much as.
cdef double CURVE_PRIOR = 20
cdef double FACTOR_PRIOR = 12
# Sceptical of new prompts and patient with those that have come back, so that a scan does not flush the latter.
cdef double NEW_POOL_PRIOR = 0.25
cdef double REUSED_POOL_PRIOR = 4
cdef double FIRST_HAZARD = 0.05


cdef inline int bin_of(int64_t age) noexcept:
    cdef int octave = 0
    while age >= 64:
        age >>= 4
        octave += 4
    while age >= 4:
        age >>= 1
        octave += 1
    return min(2 * octave + age, AGE_BINS - 1)


cdef inline int64_t start_of(int age_bin) noexcept:
    return age_bin if age_bin < 4 else <int64_t>(2 + age_bin % 2) << (age_bin // 2 - 1)


@cython.final
@cython.no_gc
cdef class Hazards:
    def __cinit__(self):
        self.bins = 1
        self.refit(1)

    cdef void waited(self, int kind, double weight, int64_t from_age, int64_t to_age) noexcept:
        cdef int age_bin = bin_of(from_age)
        while age_bin < AGE_BINS - 1 and start_of(age_bin + 1) < to_age:
            self.exposure[kind][age_bin] += weight * (start_of(age_bin + 1) - from_age)
            age_bin += 1
            from_age = start_of(age_bin)
        self.exposure[kind][age_bin] += weight * (to_age - from_age)
        self.bins = max(self.bins, age_bin + 1)

    cdef void came_back(self, int kind, double weight, int64_t age) noexcept:
        self.hits[kind][bin_of(age - 1)] += weight

    cdef void refit(self, double decay) noexcept:
        cdef int kind, age_bin, group
        for kind in range(KINDS):
            for age_bin in range(self.bins):
                self.hits[kind][age_bin] *= decay
                self.exposure[kind][age_bin] *= decay
        # The last group, system prompts and the like, would swamp the young ages.
        fit_pool(self, 0, KINDS_PER_GROUP, NEW_POOL_PRIOR)
        fit_pool(self, KINDS_PER_GROUP, KINDS - KINDS_PER_GROUP, REUSED_POOL_PRIOR)
        for group in range(GROUPS):
            fit_group(self, group * KINDS_PER_GROUP)
        memset(self.fitted, 0, sizeof(self.fitted))

    cdef float worth(self, int kind, int64_t age) noexcept:
        if not self.fitted[kind]:
            fit_worths(self, kind)
        return self.worths[kind][bin_of(age)]


cdef inline double* pool_of(Hazards model, int kind) noexcept:
    return model.pooled[kind >= KINDS_PER_GROUP]


cdef void fit_pool(Hazards model, int first, int end, double prior) noexcept:
    cdef double hits, exposure, hazard = FIRST_HAZARD
    cdef int kind, age_bin
    for age_bin in range(AGE_BINS):
        hits = exposure = 0
        if age_bin < model.bins:
            for kind in range(first, end):
                hits += model.hits[kind][age_bin]
                exposure += model.exposure[kind][age_bin]
        hazard = (hits + prior) / (exposure + prior / hazard)
        pool_of(model, first)[age_bin] = hazard


cdef void fit_group(Hazards model, int first) noexcept:
    cdef double observed[KINDS_PER_GROUP]
    cdef double expected[KINDS_PER_GROUP]
    cdef double all_observed = 0, all_expected = 0
    cdef int variant, age_bin
    for variant in range(KINDS_PER_GROUP):
        observed[variant] = expected[variant] = 0
        for age_bin in range(model.bins):
            observed[variant] += model.hits[first + variant][age_bin]
            expected[variant] += model.exposure[first + variant][age_bin] * pool_of(model, first)[age_bin]
        all_observed += observed[variant]
        all_expected += expected[variant]
    cdef double group = (all_observed + FACTOR_PRIOR) / (all_expected + FACTOR_PRIOR)
    for variant in range(KINDS_PER_GROUP):
        model.factors[first + variant] = (observed[variant] + FACTOR_PRIOR) / (expected[variant] + FACTOR_PRIOR / group)


cdef void fit_worths(Hazards model, int kind) noexcept:
    """From the oldest age down: a stay is extended over the next stretch of ages while that raises its rate."""
    cdef double hits[AGE_BINS]
    cdef double time[AGE_BINS]
    cdef double survival[AGE_BINS]
    cdef double hazard, x
    cdef int age_bin, top = -1
    for age_bin in reversed(range(AGE_BINS)):
        hazard = model.factors[kind] * pool_of(model, kind)[age_bin]
        hazard = (model.hits[kind][age_bin] + CURVE_PRIOR) / (model.exposure[kind][age_bin] + CURVE_PRIOR / hazard)
        x = hazard * (start_of(age_bin + 1) - start_of(age_bin))
        top += 1
        survival[top] = 1 / (1 + x * (1 + x * (0.5 + x / 6)))  # close to exp(-x)
        hits[top] = 1 - survival[top]
        time[top] = hits[top] / hazard
        while top and hits[top - 1] * time[top] > hits[top] * time[top - 1]:
            hits[top - 1] = hits[top] + survival[top] * hits[top - 1]
            time[top - 1] = time[top] + survival[top] * time[top - 1]
            survival[top - 1] *= survival[top]
            top -= 1
        model.worths[kind][age_bin] = hits[top] / time[top] if time[top] > 0 else 0
    model.fitted[kind] = True
