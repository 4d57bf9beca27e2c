// The grouped product for the few rows that each expert gets in a decode step.
//
// Such a product is limited by the memory bandwidth for the weights, and a BLAS call for each expert would repack them.
// Here each result is a dot product, so the weights are read once and in place.

#include "vectors.h"

#if BFLOAT16 && defined __AVX512BF16__
#include <immintrin.h>
typedef Floats Stored;  // each lane holds a pair of bfloat16 numbers
#define PER_VECTOR (2 * LANES)
#define LOAD(x) (x)
#define ADD_PRODUCT(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#else
typedef Numbers Stored;
#define PER_VECTOR LANES
#define LOAD(x) widen(x)
#define ADD_PRODUCT(sum, a, b) ((sum) + (a) * (b))
#endif

enum { WIDTH = 4, HEIGHT = LANES / WIDTH };  // rows of w and of x in a tile, which has one sum for each lane
enum { PANEL = 128, STRIP = 16 };            // rows of w in a task, and rows of x that stay in the first-level cache

INLINE long least(long a, long b) { return a < b ? a : b; }

// Multiplies `height` rows of x by WIDTH rows of w, and prefetches WIDTH rows at `next`. A row has k vectors.
INLINE void tile(const Stored *x, const Stored *w, const Stored *next, char *y, long n, long k, int height) {
    Floats sums[LANES] = {0};
    for (long i = 0; i < k; i++)
        EACH(c, WIDTH) {
            __builtin_prefetch(next + i * WIDTH + c, 0, 2);
            EACH(r, height) sums[r * WIDTH + c] = ADD_PRODUCT(sums[r * WIDTH + c], LOAD(x[r * k + i]), LOAD(w[c * k + i]));
        }
    Numbers found = narrow(sums_of(sums));
    const long size = sizeof found / LANES;
    EACH(r, height) __builtin_memcpy(y + r * n * size, (char *)&found + r * WIDTH * size, WIDTH * size);
}

// x is [rows, k], w is [experts, n, k] and y is [rows, n]. Expert e has the rows of x from ends[e - 1] to ends[e].
// n must be a multiple of 4, and k of 32.
void product(const Stored *x, const Stored *w, char *y, const int32_t *ends, long experts, long n, long k, long threads) {
    const long size = sizeof(Numbers) / LANES;
    k /= PER_VECTOR;
#pragma omp parallel for collapse(2) schedule(dynamic, 2) num_threads(threads)
    for (long e = 0; e < experts; e++)
        for (long top = 0; top < n; top += PANEL)
            for (long first = e ? ends[e - 1] : 0; first < ends[e]; first += STRIP)
                for (long j = top; j < least(n, top + PANEL); j += WIDTH)
                    for (long row = first, end = least(ends[e], first + STRIP); row < end; row += HEIGHT) {
                        const Stored *a = x + row * k, *b = w + (e * n + j) * k, *next = b + 2 * WIDTH * k;
                        char *to = y + (row * n + j) * size;
                        EACH(less, HEIGHT)
                            if (least(HEIGHT, end - row) == HEIGHT - less) tile(a, b, next, to, n, k, HEIGHT - less);
                    }
}
