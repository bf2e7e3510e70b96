"""The statistics behind `adaptive`: a proportional-hazards model of when prefixes come back.

A prefix's hazard is that of its kind, times a ratio for the way in which its last turn ended. The model uses only the
four basic operations, so that every machine computes the same victims.
"""

cimport cython
from libc.string cimport memset


# Estimates lean on one another where evidence is thin: a kind's own curve on its pool's times its factor, a kind's
# factor on its group's, and an age on the one before. Each prior is the number of hits that it weighs as much as.
cdef double CURVE_PRIOR = 20
cdef double FACTOR_PRIOR = 12
# Likewise an ending leans on its outcome, and an outcome on all endings.
cdef double ENDING_CURVE_PRIOR = 16
# Sceptical of new prompts and patient with those that have come back, so that a scan does not flush the latter.
cdef double NEW_POOL_PRIOR = 0.25
cdef double REUSED_POOL_PRIOR = 4
cdef double FIRST_HAZARD = 0.05
# A caller that says a conversation is over is believed, until its conversations do come back.
cdef double[4] OUTCOME_RATIOS = [1, 1, 1, 0.05]


cdef inline int pool_of(int kind) noexcept:
    return (kind >= KINDS_PER_GROUP) + (kind >= KINDS - KINDS_PER_GROUP)


@cython.final
@cython.no_gc
cdef class Hazards:
    def __cinit__(self):
        self.bins = 1
        self.refit(1)

    cdef void waited(self, int kind, int ending, double weight, int64_t from_age, int64_t to_age) noexcept:
        cdef Evidence* of_ending = &self.of_ending[pool_of(kind)][ending]
        cdef int age_bin = bin_of(from_age)
        cdef int64_t until
        self.has_seen[ending] = True
        while True:
            until = min(to_age, start_of(age_bin + 1)) if age_bin < AGE_BINS - 1 else to_age
            self.of_kind[kind].exposure[age_bin] += weight * (until - from_age)
            of_ending.exposure[age_bin] += self.factors[kind] * weight * (until - from_age)
            if until == to_age:
                break
            age_bin, from_age = age_bin + 1, until
        self.bins = max(self.bins, age_bin + 1)

    cdef void came_back(self, int kind, int ending, double weight, int64_t age) noexcept:
        self.of_kind[kind].hits[bin_of(age - 1)] += weight
        self.of_ending[pool_of(kind)][ending].hits[bin_of(age - 1)] += weight

    cdef void refit(self, double decay) noexcept:
        cdef int kind, group, pool, ending
        for kind in range(KINDS):
            fade(&self.of_kind[kind], decay, self.bins)
            self.hazards[kind].is_fitted = False
        for pool in range(POOLS):
            for ending in range(ENDINGS):
                if self.has_seen[ending]:
                    fade(&self.of_ending[pool][ending], decay, self.bins)
                self.ratios[pool][ending].is_fitted = False
        # The last group, system prompts and the like, would swamp the young ages.
        fit_pool(self, 0, KINDS_PER_GROUP, NEW_POOL_PRIOR)
        fit_pool(self, KINDS_PER_GROUP, KINDS - KINDS_PER_GROUP, REUSED_POOL_PRIOR)
        for group in range(GROUPS):
            fit_group(self, group * KINDS_PER_GROUP)

    cdef float worth(self, int kind, int ending, int64_t age) noexcept:
        cdef Curve* hazards = &self.hazards[kind]
        cdef Curve* ratios = &self.ratios[pool_of(kind)][ending]
        if not hazards.is_fitted:
            fit_kind(self, kind)
        if not ratios.is_fitted:
            fit_endings(self, pool_of(kind), ending // LENGTHS)
        cdef int age_bin, last = min(max(bin_of(age), self.bins), AGE_BINS - 1)
        cdef double hazard, x, returning, waiting = 1, hits = 0, time = 0, best = 0
        for age_bin in range(bin_of(age), last + 1):
            hazard = <double>hazards.at[age_bin] * ratios.at[age_bin]
            x = hazard * (start_of(age_bin + 1) - start_of(age_bin))
            # Close to 1 - exp(-x). Beyond all evidence the hazard stays as it is, so all come back in the end.
            x *= 1 + x * (0.5 + x / 6)
            returning = waiting * x / (1 + x) if age_bin < last else waiting
            waiting -= returning
            hits += returning
            time += returning / hazard
            if hits > best * time:
                best = hits / time
        return best


cdef inline void fade(Evidence* evidence, double decay, int bins) noexcept:
    cdef int age_bin
    for age_bin in range(bins):
        evidence.hits[age_bin] *= decay
        evidence.exposure[age_bin] *= decay


cdef inline void add_to(Evidence* total, const Evidence* part, int bins) noexcept:
    cdef int age_bin
    for age_bin in range(bins):
        total.hits[age_bin] += part.hits[age_bin]
        total.exposure[age_bin] += part.exposure[age_bin]


cdef inline double blend(double hits, double exposure, double expected, double prior) noexcept:
    """The rate that was seen, drawn toward the expected one. It is never 0, so that it can be divided by."""
    return max(1e-15, (hits + prior) / (exposure + prior / expected))


cdef inline double* pooled_for(Hazards model, int kind) noexcept:
    return model.pooled[kind >= KINDS_PER_GROUP]


cdef void fit_pool(Hazards model, int first, int end, double prior) noexcept:
    cdef Evidence total
    cdef double hazard = FIRST_HAZARD
    cdef int kind, age_bin
    memset(&total, 0, sizeof(total))
    for kind in range(first, end):
        add_to(&total, &model.of_kind[kind], model.bins)
    for age_bin in range(AGE_BINS):
        if age_bin < model.bins:
            hazard = blend(total.hits[age_bin], total.exposure[age_bin], hazard, prior)
        pooled_for(model, first)[age_bin] = hazard


cdef struct Tally:
    double observed
    double expected


cdef inline Tally tally(const Evidence* evidence, const double* hazards, int bins) noexcept:
    """The hits that came, and those that `hazards` would have given."""
    cdef Tally sums = Tally(0, 0)
    cdef int age_bin
    for age_bin in range(bins):
        sums.observed += evidence.hits[age_bin]
        sums.expected += evidence.exposure[age_bin] * hazards[age_bin]
    return sums


cdef void fit_group(Hazards model, int first) noexcept:
    cdef Tally variants[KINDS_PER_GROUP]
    cdef Tally whole = Tally(0, 0)
    cdef int i
    for i in range(KINDS_PER_GROUP):
        variants[i] = tally(&model.of_kind[first + i], pooled_for(model, first), model.bins)
        whole = Tally(whole.observed + variants[i].observed, whole.expected + variants[i].expected)
    cdef double group = blend(whole.observed, whole.expected, 1, FACTOR_PRIOR)
    for i in range(KINDS_PER_GROUP):
        model.factors[first + i] = blend(variants[i].observed, variants[i].expected, group, FACTOR_PRIOR)


cdef void fit_kind(Hazards model, int kind) noexcept:
    cdef Evidence* own = &model.of_kind[kind]
    cdef double expected
    cdef int age_bin
    for age_bin in range(AGE_BINS):
        expected = model.factors[kind] * pooled_for(model, kind)[age_bin]
        model.hazards[kind].at[age_bin] = blend(own.hits[age_bin], own.exposure[age_bin], expected, CURVE_PRIOR)
    model.hazards[kind].is_fitted = True


cdef void fit_endings(Hazards model, int pool, int outcome) noexcept:
    """Where all turns end alike, or nobody says how they end, the ratios are 1."""
    cdef Evidence of_any, of_outcome
    cdef double any_hazards[AGE_BINS]
    cdef double outcome_hazards[AGE_BINS]
    cdef double hazards[AGE_BINS]
    cdef int ending, age_bin
    memset(&of_any, 0, sizeof(Evidence))
    memset(&of_outcome, 0, sizeof(Evidence))
    for ending in range(ENDINGS):
        if model.has_seen[ending]:
            add_to(&of_any, &model.of_ending[pool][ending], model.bins)
            if ending // LENGTHS == outcome:
                add_to(&of_outcome, &model.of_ending[pool][ending], model.bins)
    for age_bin in range(AGE_BINS):
        any_hazards[age_bin] = blend(
            of_any.hits[age_bin], of_any.exposure[age_bin], model.pooled[pool > 0][age_bin], NEW_POOL_PRIOR
        )
    refine(&of_outcome, any_hazards, OUTCOME_RATIOS[outcome], outcome_hazards)
    for ending in range(LENGTHS * outcome, LENGTHS * (outcome + 1)):
        refine(&model.of_ending[pool][ending], outcome_hazards, 1, hazards)
        for age_bin in range(AGE_BINS):
            model.ratios[pool][ending].at[age_bin] = hazards[age_bin] / any_hazards[age_bin]
        model.ratios[pool][ending].is_fitted = True


cdef void refine(const Evidence* part, const double* of_whole, double expected_ratio, double* of_part) noexcept:
    """The hazards of a part of some prefixes: those of the whole times a factor, but for ages with evidence enough."""
    cdef Tally sums = tally(part, of_whole, AGE_BINS)
    cdef double factor = blend(sums.observed, sums.expected, expected_ratio, FACTOR_PRIOR * expected_ratio)
    cdef int i
    for i in range(AGE_BINS):
        of_part[i] = blend(part.hits[i], part.exposure[i], factor * of_whole[i], ENDING_CURVE_PRIOR)
