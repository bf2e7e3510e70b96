/* The loops that touch every token, once in portable C and once with AVX2, chosen at run time.
 * Both paths give the same results, bit for bit. */
#ifndef RADIXLIB_SIMD_H
#define RADIXLIB_SIMD_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define RX_HAS_AVX2 1
#define RX_AVX2 static __attribute__((target("avx2")))
#endif

#define RX_STRIPE 32    /* bytes that a digest takes in one step */
#define RX_SEGMENT 2048 /* bytes that one pass over the secret covers */

static uint64_t rx_secret[2][RX_SEGMENT / 8];

static inline uint64_t rx_mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
    return x ^ (x >> 31);
}

/* Plain loops that the compiler vectorises for whichever target they are instantiated with.
 * Each returns the OR of its input, from which the caller reads whether every value was in range. */
#define RX_DEFINE_PASSES(LINKAGE, path)                                                         \
    LINKAGE uint32_t rx_or32_##path(const uint32_t *in, size_t n) {                             \
        uint32_t seen = 0;                                                                      \
        size_t quarter;                                                                         \
        for (; n && (uintptr_t)in % 64; n--) seen |= *in++;                                     \
        quarter = n / 64 * 16; /* four aligned streams keep more cache misses in flight */      \
        for (size_t i = 0; i < quarter; i++)                                                    \
            seen |= in[i] | in[quarter + i] | in[2 * quarter + i] | in[3 * quarter + i];        \
        for (size_t i = 4 * quarter; i < n; i++) seen |= in[i];                                 \
        return seen;                                                                            \
    }                                                                                           \
    LINKAGE uint32_t rx_copy32_##path(const uint32_t *in, uint32_t *__restrict out, size_t n) { \
        uint32_t seen = 0;                                                                      \
        for (size_t i = 0; i < n; i++) seen |= out[i] = in[i];                                  \
        return seen;                                                                            \
    }                                                                                           \
    LINKAGE uint64_t rx_or64_##path(const uint64_t *in, size_t n) {                             \
        uint64_t seen = 0;                                                                      \
        size_t quarter = n / 32 * 8;                                                            \
        for (size_t i = 0; i < quarter; i++)                                                    \
            seen |= in[i] | in[quarter + i] | in[2 * quarter + i] | in[3 * quarter + i];        \
        for (size_t i = 4 * quarter; i < n; i++) seen |= in[i];                                 \
        return seen;                                                                            \
    }                                                                                           \
    LINKAGE void rx_widen_##path(const void *in, int bytes, uint32_t *__restrict out, size_t n) { \
        if (bytes == 1)                                                                         \
            for (size_t i = 0; i < n; i++) out[i] = ((const uint8_t *)in)[i];                   \
        else if (bytes == 2)                                                                    \
            for (size_t i = 0; i < n; i++) out[i] = ((const uint16_t *)in)[i];                  \
        else if (n)                                                                             \
            memcpy(out, in, 4 * n);                                                             \
    }

/* Runs of consecutive values: how far the first one goes, and writing one out. */
#define RX_DEFINE_RUNS(LINKAGE, path)                                                           \
    LINKAGE size_t rx_run_length_##path(const uint32_t *in, size_t n) {                         \
        size_t i = 1;                                                                           \
        for (; i + 64 <= n; i += 64) {                                                          \
            uint32_t broken = 0, first = in[0] + (uint32_t)i;                                   \
            for (uint32_t j = 0; j < 64; j++) broken |= in[i + j] ^ (first + j);                \
            if (broken) break;                                                                  \
        }                                                                                       \
        while (i < n && in[i] == in[0] + (uint32_t)i) i++;                                      \
        return i;                                                                               \
    }                                                                                           \
    LINKAGE void rx_fill_run_##path(uint32_t *out, uint32_t first, size_t n) {                  \
        for (size_t i = 0; i < n; i++) out[i] = first++;                                        \
    }

/* Text of 2 or 4 bytes a character, at the narrowest width that fits it. `out` is written only if that is narrower. */
#define RX_DEFINE_NARROW_TEXT(LINKAGE, path)                                                    \
    LINKAGE int rx_narrow_text_##path(const void *in, int bytes, void *__restrict out, size_t n) { \
        const uint16_t *halves = in;                                                            \
        const uint32_t *words = in;                                                             \
        uint32_t seen;                                                                          \
        if (bytes == 2) {                                                                       \
            uint16_t seen_half = 0;                                                             \
            for (size_t i = 0; i < n; i++) seen_half |= halves[i];                              \
            if (seen_half >> 8) return 2;                                                       \
            for (size_t i = 0; i < n; i++) ((uint8_t *)out)[i] = (uint8_t)halves[i];            \
            return 1;                                                                           \
        }                                                                                       \
        seen = rx_or32_##path(words, n);                                                        \
        if (seen >> 16) return 4;                                                               \
        if (seen >> 8) {                                                                        \
            for (size_t i = 0; i < n; i++) ((uint16_t *)out)[i] = (uint16_t)words[i];           \
            return 2;                                                                           \
        }                                                                                       \
        for (size_t i = 0; i < n; i++) ((uint8_t *)out)[i] = (uint8_t)words[i];                 \
        return 1;                                                                               \
    }

/* The first index from `start`, wrapping round, at which max(floors[i], dues[i] - paid) is least. */
#define RX_DEFINE_LEAST_OWED(LINKAGE, path)                                                     \
    LINKAGE inline int32_t rx_min_owed_##path(const int32_t *floors, const int32_t *dues, int32_t paid, size_t n) { \
        int32_t least = INT32_MAX;                                                              \
        for (size_t i = 0; i < n; i++) {                                                        \
            int32_t owed = dues[i] - paid > floors[i] ? dues[i] - paid : floors[i];             \
            least = owed < least ? owed : least;                                                \
        }                                                                                       \
        return least;                                                                           \
    }                                                                                           \
    LINKAGE size_t rx_shortest_queue_##path(const int32_t *floors, const int32_t *dues, int32_t paid, size_t n, \
                                        size_t start) {                                         \
        int32_t least = rx_min_owed_##path(floors, dues, paid, n);                              \
        for (size_t i = start;; i = 0) {                                                        \
            while (i + 64 <= n && rx_min_owed_##path(floors + i, dues + i, paid, 64) > least) i += 64; \
            for (; i < n; i++)                                                                  \
                if (floors[i] <= least && dues[i] - paid <= least) return i;                    \
        }                                                                                       \
    }

/* Digests of `count` consecutive blocks. SUM hashes whole stripes; a block's ragged end is padded with zeros. */
#define RX_DEFINE_DIGEST(LINKAGE, path)                                                          \
    LINKAGE void rx_digest_##path(const uint8_t *in, size_t size, size_t count, uint64_t *out) { \
        size_t whole = size - size % RX_STRIPE;                                                  \
        for (size_t block = 0; block < count; block++, in += size) {                             \
            uint64_t digest = size;                                                              \
            for (size_t at = 0; at < whole; at += RX_SEGMENT) {                                  \
                size_t bytes = whole - at < RX_SEGMENT ? whole - at : RX_SEGMENT;                \
                digest = rx_mix(digest + rx_sum_##path(in + at, bytes));                         \
            }                                                                                    \
            if (whole < size) {                                                                  \
                uint8_t last[RX_STRIPE] = {0};                                                   \
                memcpy(last, in + whole, size - whole);                                          \
                digest = rx_mix(digest + rx_sum_##path(last, RX_STRIPE));                        \
            }                                                                                    \
            out[block] = digest;                                                                 \
        }                                                                                        \
    }

static size_t rx_mismatch_portable(const uint32_t *a, const uint32_t *b, size_t n) {
    size_t i = 0;
    while (i + 64 <= n && memcmp(a + i, b + i, 256) == 0) i += 64;
    while (i < n && a[i] == b[i]) i++;
    return i;
}

static size_t rx_mismatch_wide_portable(const uint32_t *a, const uint64_t *b, size_t n) {
    size_t i = 0;
    for (; i + 64 <= n; i += 64) {
        uint64_t differ = 0;
        for (size_t j = i; j < i + 64; j++) differ |= a[j] ^ b[j];
        if (differ) break;
    }
    while (i < n && a[i] == b[i]) i++;
    return i;
}

static uint64_t rx_narrow_portable(const uint64_t *in, uint32_t *__restrict out, size_t n) {
    uint64_t seen = 0;
    for (size_t i = 0; i < n; i++) {
        seen |= in[i];
        out[i] = (uint32_t)in[i];
    }
    return seen;
}

/* Two NH sums (the hash inside UMAC) under different secrets, since one alone is only good for 32 bits. */
static inline uint64_t rx_sum_portable(const uint8_t *in, size_t bytes) {
    uint64_t first = 0, second = 0;
    for (size_t i = 0; i < bytes / 8; i++) {
        uint64_t word, x, y;
        memcpy(&word, in + 8 * i, 8);
        x = word ^ rx_secret[0][i];
        y = word ^ rx_secret[1][i];
        first += (x & 0xFFFFFFFFu) * (x >> 32);
        second += (y & 0xFFFFFFFFu) * (y >> 32);
    }
    return first + (second << 32 | second >> 32);
}

RX_DEFINE_PASSES(static, portable)
RX_DEFINE_DIGEST(static, portable)
RX_DEFINE_RUNS(static, portable)
RX_DEFINE_NARROW_TEXT(static, portable)
RX_DEFINE_LEAST_OWED(static, portable)

#ifdef RX_HAS_AVX2
#define RX_LOAD(address) _mm256_loadu_si256((const __m256i *)(address))
/* A tree's keys have seldom been touched lately, and the processor's own prefetching stops at each page boundary. */
#define RX_AHEAD 256 /* words */

RX_AVX2 size_t rx_mismatch_avx2(const uint32_t *a, const uint32_t *b, size_t n) {
    size_t i = 0;
    for (; i + 32 <= n; i += 32) {
        __m256i differ = _mm256_setzero_si256();
        for (size_t j = i; j < i + 32; j += 8)
            differ = _mm256_or_si256(differ, _mm256_xor_si256(RX_LOAD(a + j), RX_LOAD(b + j)));
        if (!_mm256_testz_si256(differ, differ)) break;
    }
    for (; i + 8 <= n; i += 8) {
        unsigned differ = ~(unsigned)_mm256_movemask_epi8(_mm256_cmpeq_epi32(RX_LOAD(a + i), RX_LOAD(b + i)));
        if (differ) return i + (size_t)__builtin_ctz(differ) / 4;
    }
    while (i < n && a[i] == b[i]) i++;
    return i;
}

RX_AVX2 size_t rx_mismatch_wide_avx2(const uint32_t *a, const uint64_t *b, size_t n) {
    size_t i = 0;
    for (; i + 32 <= n; i += 32) {
        __m256i differ = _mm256_setzero_si256();
        if (i + RX_AHEAD + 32 <= n) {
            __builtin_prefetch(a + i + RX_AHEAD);
            __builtin_prefetch(a + i + RX_AHEAD + 16);
        }
        for (size_t j = i; j < i + 32; j += 4) {
            __m256i widened = _mm256_cvtepu32_epi64(_mm_loadu_si128((const __m128i *)(a + j)));
            differ = _mm256_or_si256(differ, _mm256_xor_si256(widened, RX_LOAD(b + j)));
        }
        if (!_mm256_testz_si256(differ, differ)) break;
    }
    while (i < n && a[i] == b[i]) i++;
    return i;
}

RX_AVX2 uint64_t rx_narrow_avx2(const uint64_t *in, uint32_t *__restrict out, size_t n) {
    __m256i seen = _mm256_setzero_si256();
    size_t i = 0;
    for (size_t j = 0; j < RX_AHEAD && j < n; j += 16) __builtin_prefetch(out + j, 1);
    for (; i + 16 <= n; i += 16) {
        if (i + RX_AHEAD < n) __builtin_prefetch(out + i + RX_AHEAD, 1);
        for (size_t j = i; j < i + 16; j += 8) {
            __m256i first = RX_LOAD(in + j), second = RX_LOAD(in + j + 4);
            __m256 low_halves = _mm256_shuffle_ps(_mm256_castsi256_ps(first), _mm256_castsi256_ps(second), 0x88);
            _mm256_storeu_si256((__m256i *)(out + j), _mm256_permute4x64_epi64(_mm256_castps_si256(low_halves), 0xD8));
            seen = _mm256_or_si256(seen, _mm256_or_si256(first, second));
        }
    }
    return (uint64_t)(seen[0] | seen[1] | seen[2] | seen[3]) | rx_narrow_portable(in + i, out + i, n - i);
}

RX_AVX2 inline uint64_t rx_sum_avx2(const uint8_t *in, size_t bytes) {
    __m256i first = _mm256_setzero_si256(), second = first, pairs;
    __m128i sums;
    uint64_t low, high;
    for (size_t at = 0; at < bytes; at += RX_STRIPE) {
        __m256i words = RX_LOAD(in + at);
        __m256i x = _mm256_xor_si256(words, RX_LOAD(&rx_secret[0][at / 8]));
        __m256i y = _mm256_xor_si256(words, RX_LOAD(&rx_secret[1][at / 8]));
        first = _mm256_add_epi64(first, _mm256_mul_epu32(x, _mm256_srli_epi64(x, 32)));
        second = _mm256_add_epi64(second, _mm256_mul_epu32(y, _mm256_srli_epi64(y, 32)));
    }
    pairs = _mm256_add_epi64(_mm256_unpacklo_epi64(first, second), _mm256_unpackhi_epi64(first, second));
    sums = _mm_add_epi64(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
    low = (uint64_t)_mm_cvtsi128_si64(sums);
    high = (uint64_t)_mm_extract_epi64(sums, 1);
    return low + (high << 32 | high >> 32);
}

RX_DEFINE_PASSES(RX_AVX2, avx2)
RX_DEFINE_DIGEST(RX_AVX2, avx2)
RX_DEFINE_RUNS(RX_AVX2, avx2)
RX_DEFINE_NARROW_TEXT(RX_AVX2, avx2)
RX_DEFINE_LEAST_OWED(RX_AVX2, avx2)
#endif

typedef struct {
    const char *name;
    size_t (*mismatch)(const uint32_t *, const uint32_t *, size_t);
    uint32_t (*or32)(const uint32_t *, size_t);
    uint32_t (*copy32)(const uint32_t *, uint32_t *, size_t);
    uint64_t (*narrow)(const uint64_t *, uint32_t *, size_t);
    void (*widen)(const void *, int, uint32_t *, size_t);
    void (*digest)(const uint8_t *, size_t, size_t, uint64_t *);
    int (*narrow_text)(const void *, int, void *, size_t);
    size_t (*shortest_queue)(const int32_t *, const int32_t *, int32_t, size_t, size_t);
    size_t (*run_length)(const uint32_t *, size_t);
    void (*fill_run)(uint32_t *, uint32_t, size_t);
    size_t (*mismatch_wide)(const uint32_t *, const uint64_t *, size_t);
    uint64_t (*or64)(const uint64_t *, size_t);
} rx_kernels;

#define RX_KERNELS(path) \
    ((rx_kernels){#path, rx_mismatch_##path, rx_or32_##path, rx_copy32_##path, rx_narrow_##path, \
                  rx_widen_##path, rx_digest_##path, rx_narrow_text_##path, rx_shortest_queue_##path, \
                  rx_run_length_##path, rx_fill_run_##path, rx_mismatch_wide_##path, rx_or64_##path})

static rx_kernels rx_choose(int portable) {
    for (uint64_t i = 0; i < RX_SEGMENT / 4; i++) rx_secret[i % 2][i / 2] = rx_mix((i + 1) * 0x9E3779B97F4A7C15ULL);
#ifdef RX_HAS_AVX2
    if (!portable && __builtin_cpu_supports("avx2")) return RX_KERNELS(avx2);
#endif
    (void)portable;
    return RX_KERNELS(portable);
}

#endif
