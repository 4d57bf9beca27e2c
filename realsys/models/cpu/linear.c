// y = x @ w.T with AVX-512, for the few rows of a decode step.
//
// Such a product is limited by the memory bandwidth for w. BLAS libraries repack w, on each call or into a second copy.
// Here x is transposed instead, so that w is read once, in place, and its next rows are prefetched.
//
// With BFLOAT16, each float of x and w holds a pair of bfloat16 numbers, and k counts pairs. The sums are float32, and
// so is y unless it is `rounded`.

#include "vectors.h"

enum { STRIP = 64, PANEL = 48 };  // rows of x in a tile, and of w in a task

#if BFLOAT16
#define ADD_PRODUCT(sum, w, x) _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(w), (__m512bh)(x))
#else
#define ADD_PRODUCT(sum, w, x) ((sum) + (w) * (x))
#endif

INLINE long least(long a, long b) { return a < b ? a : b; }

// Transposes a block of up to 16 x 16.
// Beyond `rows` and `columns` nothing is read; `width` numbers are written for each column.
INLINE void transpose(const float *from, long from_step, long rows, long columns, float *to, long to_step, long width) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    __m512 a[LANES], b[LANES];
    EACH(i, LANES)
        a[i] = _mm512_maskz_loadu_ps(i < rows ? (1 << columns) - 1 : 0, from + least(i, rows - 1) * from_step);
    EACH(round, 4) {
        EACH(i, LANES) b[i] = _mm512_permutex2var_ps(a[i / 2], i % 2 ? high : low, a[i / 2 + 8]);
        EACH(i, LANES) a[i] = b[i];
    }
    EACH(i, LANES)
        if (i < columns) _mm512_mask_storeu_ps(to + i * to_step, (1 << width) - 1, a[i]);
}

// Stores a block of sums, which has a row for each row of w, into y.
INLINE void store(const float *sums, long width, long rows, void *y, long at, long n, long rounded) {
    if (!BFLOAT16 || !rounded) return transpose(sums, STRIP, width, rows, (float *)y + at, n, width);
#if BFLOAT16
    Floats block[LANES];
    transpose(sums, STRIP, width, LANES, (float *)block, LANES, LANES);
    for (long i = 0; i < rows; i++)
        _mm256_mask_storeu_epi16((uint16_t *)y + at + i * n, (1 << width) - 1, (__m256i)narrow(block[i]));
#endif
}

// Multiplies `count` rows of w by one strip of x, into out[row of w][row of x]. A tile's sums fill the registers.
INLINE void multiply(const float *strip, const float *w, long count, long k, float *out, int height, int vectors) {
    for (long top = 0; top < count; top += height) {
        __m512 sums[8][4] = {0};
        const float *rows[8], *next = w + (top + height) * k;
        EACH(r, height) rows[r] = w + least(top + r, count - 1) * k;
        for (long i = 0; i < k; i++) {
            __builtin_prefetch(next + i * height, 0, 2);
            EACH(r, height)
                EACH(v, vectors)
                    sums[r][v] = ADD_PRODUCT(sums[r][v], rows[r][i], _mm512_load_ps(strip + (i * vectors + v) * LANES));
        }
        EACH(r, height)
            EACH(v, vectors) _mm512_store_ps(out + (top + r) * STRIP + v * LANES, sums[r][v]);
    }
}

// x is [m, k], w is [n, k] and y is [m, n], all contiguous. `scratch` is aligned, and fits x with m rounded up to 16.
void linear(const float *x, const float *w, void *y, float *scratch, long m, long n, long k, long rounded, long threads) {
    const long padded = (m + LANES - 1) / LANES * LANES;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (long i = 0; i < k; i += LANES)
            for (long row = 0; row < m; row += LANES) {
                long first = row / STRIP * STRIP, width = least(STRIP, padded - first);
                float *to = scratch + first * k + i * width + row - first;
                transpose(x + row * k + i, k, least(LANES, m - row), least(LANES, k - i), to, width, LANES);
            }
#pragma omp for nowait
        for (long top = 0; top < n; top += PANEL)
            for (long first = 0; first < m; first += STRIP) {
                _Alignas(64) float out[PANEL * STRIP];
                const float *strip = scratch + first * k, *panel = w + top * k;
                long count = least(PANEL, n - top), rows = least(STRIP, m - first);
                if (rows > 48) multiply(strip, panel, count, k, out, 6, 4);
                else if (rows > 32) multiply(strip, panel, count, k, out, 8, 3);
                else if (rows > 16) multiply(strip, panel, count, k, out, 8, 2);
                else multiply(strip, panel, count, k, out, 8, 1);
                for (long row = 0; row < rows; row += LANES)
                    for (long j = 0; j < count; j += LANES)
                        store(out + j * STRIP + row, least(LANES, count - j), least(LANES, rows - row), y,
                              (first + row) * n + top + j, n, rounded);
            }
    }
}
