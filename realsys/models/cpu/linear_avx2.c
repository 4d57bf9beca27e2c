// y = x @ w.T in float32, by the method of linear.c, for AVX2's 16 registers of 8 numbers.
//
// x is copied into strips, and w is read in place. HEIGHT rows of w stay in the L1 cache while the strips pass by from
// the L2 cache. A vector holds two terms each of 4 rows of x, and w is broadcast in pairs. So no lanes are idle with as
// few as 4 rows, and up to 8 rows are multiplied as fast as w comes from memory.

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

enum { STRIP = 8, HEIGHT = 6 };              // a tile: STRIP rows of x by HEIGHT rows of w, in 12 registers
enum { PANEL = 16 * HEIGHT };                // the most rows of w in a task
enum { MOST_ROWS = 192, CACHED = 1 << 16 };  // of the strips that pass by together: their rows, and about their numbers

typedef struct __attribute__((may_alias)) { float terms[2]; } Pair;

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long parts(long size, long part) { return (size + part - 1) / part; }

// to[j][i] = from[i][j], for `rows` and `columns` of `from`. Nothing else is read or written.
INLINE void transpose(const float *from, long from_step, long rows, long columns, float *to, long to_step) {
    const long whole_rows = rows / 8 * 8, whole_columns = columns / 4 * 4;
    for (long j = 0; j < whole_columns; j += 4)
        for (long i = 0; i < whole_rows; i += 8) {
            const float *at = from + i * from_step + j;
            __m256 in[4];
            EACH(r, 4) in[r] = _mm256_loadu2_m128(at + (r + 4) * from_step, at + r * from_step);
            const __m256 a[] = {_mm256_unpacklo_ps(in[0], in[1]), _mm256_unpackhi_ps(in[0], in[1])};
            const __m256 b[] = {_mm256_unpacklo_ps(in[2], in[3]), _mm256_unpackhi_ps(in[2], in[3])};
            EACH(r, 2) {
                _mm256_storeu_ps(to + (j + 2 * r) * to_step + i, _mm256_shuffle_ps(a[r], b[r], 0x44));
                _mm256_storeu_ps(to + (j + 2 * r + 1) * to_step + i, _mm256_shuffle_ps(a[r], b[r], 0xee));
            }
        }
    for (long j = whole_rows < rows ? 0 : whole_columns; j < columns; j++)
        for (long i = j < whole_columns ? whole_rows : 0; i < rows; i++) to[j * to_step + i] = from[i * from_step + j];
}

// Interleaves the pairs of `count` rows of x, into `vectors` for each. The last row is repeated to fill them.
INLINE void fill_strip(const Pair *x, long count, long k, Pair *strip, int vectors) {
    const Pair *rows[STRIP];
    EACH(r, 4 * vectors) rows[r] = x + least(r, count - 1) * k;
    for (long i = 0; i < k; i++) EACH(r, 4 * vectors) strip[i * 4 * vectors + r] = rows[r][i];
}

// Multiplies into out[row of w][row of x], and meanwhile prefetches `pace` rows of w from `next` on.
// The empty `asm` statements pin values to registers. Without them gcc 12 loads x again for each row, a tenth slower.
INLINE void tile(const Pair *const *rows, const Pair *strip, long k, int vectors, const Pair *next, long pace, float *out) {
    __m256 sums[HEIGHT][2];
    EACH(r, HEIGHT) EACH(v, 2) sums[r][v] = _mm256_setzero_ps();
#pragma GCC unroll 2
    for (long i = 0; i < k; i++) {
        __m256 x[2];
        __builtin_prefetch(next + i * pace, 0, 2);
        EACH(v, vectors) {
            x[v] = _mm256_loadu_ps(strip[(i * vectors + v) * 4].terms);
            __asm__ volatile("" : "+x"(x[v]));
        }
        EACH(r, HEIGHT) {
            double pair;
            memcpy(&pair, rows[r] + i, sizeof pair);
            EACH(v, vectors) {
                sums[r][v] = _mm256_fmadd_ps((__m256)_mm256_set1_pd(pair), x[v], sums[r][v]);
                __asm__ volatile("" : "+x"(sums[r][v]));
            }
        }
    }
    EACH(r, HEIGHT) {
        const __m256d unordered = (__m256d)_mm256_hadd_ps(sums[r][0], sums[r][1]);  // rows 0, 1, 4, 5, 2, 3, 6, 7
        _mm256_store_ps(out + r * MOST_ROWS, (__m256)_mm256_permute4x64_pd(unordered, 0xd8));
    }
}

// `count` rows of w, at most PANEL, times the `m` rows of x in `strips`.
static __attribute__((noinline)) void multiply(const Pair *strips, long m, const Pair *w, long count, long k, float *y,
                                               long n) {
    _Alignas(64) float out[PANEL][MOST_ROWS];
    const long pace = parts(HEIGHT, parts(m, STRIP));  // so that memory is read at an even rate
    for (long top = 0; top < count; top += HEIGHT) {
        const Pair *rows[HEIGHT];
        EACH(r, HEIGHT) rows[r] = w + least(top + r, count - 1) * k;
        for (long first = 0; first < m; first += STRIP) {
            const Pair *next = w + (top + HEIGHT + least(first / STRIP * pace, HEIGHT - 1)) * k;
            if (m - first > 4) tile(rows, strips + first * k, k, 2, next, pace, out[top] + first);
            else tile(rows, strips + first * k, k, 1, next, pace, out[top] + first);
        }
    }
    transpose(*out, MOST_ROWS, count, m, y, n);
}

// The strip of x that starts at row `first` of `m`.
INLINE void make_strip(const Pair *x, long first, long m, long k, Pair *strips) {
    if (m - first > 4) fill_strip(x + first * k, m - first, k, strips + first * k, 2);
    else fill_strip(x + first * k, m - first, k, strips + first * k, 1);
}

// As `multiply`, for any `m` above 0: the strips go in groups of equal size that fit the L2 cache.
INLINE void multiply_all(const Pair *strips, long m, const Pair *w, long count, long k, float *y, long n) {
    const long groups = parts(parts(m, STRIP), least(MOST_ROWS / STRIP, parts(CACHED, STRIP * 2 * k)));
    const long together = STRIP * parts(parts(m, STRIP), groups);
    for (long first = 0; first < m; first += together)
        multiply(strips + first * k, least(together, m - first), w, count, k, y + first * n, n);
}

// x is [m, k], w is [n, k] and y is [m, n], all contiguous, where k counts pairs, and no size is 0.
// `scratch` fits x with m rounded up to 8.
void linear(const Pair *x, const Pair *w, float *y, Pair *scratch, long m, long n, long k, long threads) {
    const long tasks = parts(parts(n, PANEL), threads) * threads, panel = HEIGHT * parts(parts(n, HEIGHT), tasks);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (long first = 0; first < m; first += STRIP) make_strip(x, first, m, k, scratch);
#pragma omp for nowait
        for (long top = 0; top < n; top += panel)
            multiply_all(scratch, m, w + top * k, least(panel, n - top), k, y + top, n);
    }
}

// The same where w is [experts, n, k], and expert e has the rows of x from ends[e - 1] to ends[e].
// `scratch` fits x and 8 more rows for each expert.
void grouped(const Pair *x, const Pair *w, float *y, Pair *scratch, const int32_t *ends, long experts, long n, long k,
             long threads) {
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (long e = 0; e < experts; e++)
            for (long start = e ? ends[e - 1] : 0, first = 0; start + first < ends[e]; first += STRIP)
                make_strip(x + start * k, first, ends[e] - start, k, scratch + (start + e * STRIP) * k);
#pragma omp for collapse(2) schedule(dynamic, 2) nowait
        for (long e = 0; e < experts; e++)
            for (long top = 0; top < n; top += PANEL) {
                const long start = e ? ends[e - 1] : 0;
                if (start < ends[e])
                    multiply_all(scratch + (start + e * STRIP) * k, ends[e] - start, w + (e * n + top) * k,
                                 least(PANEL, n - top), k, y + start * n + top, n);
            }
    }
}
