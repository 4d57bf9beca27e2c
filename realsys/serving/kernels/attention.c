// Attention for one new token of each sequence, straight from the pages of the KV cache. torch would gather them
// into a padded copy first, with a prompt that a group shares once for each of its samples.
//
// Defined by the caller: BFLOAT16 (else float32), BLOCK tokens a page, HEADS of keys, GROUP query heads for each of
// those, and the head's SIZE. BLOCK and SIZE are multiples of 16.

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif
#define INLINE static inline __attribute__((always_inline))
#define VECTOR(type, lanes) type __attribute__((vector_size(lanes * sizeof(type)), aligned(sizeof(type)), may_alias))
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

typedef VECTOR(float, LANES) Floats;
typedef VECTOR(uint32_t, LANES) Bits;
enum { PARTS = SIZE / LANES };

#if BFLOAT16
typedef uint16_t Number;
typedef VECTOR(uint16_t, LANES) Numbers;
INLINE Floats widen(Numbers x) { return (Floats)(__builtin_convertvector(x, Bits) << 16); }
INLINE Numbers narrow(Floats x) {
    return __builtin_convertvector(((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) >> 16 | (Bits)(x != x), Numbers);
}
#else
typedef float Number;
typedef Floats Numbers;
#define widen(x) (x)
#define narrow(x) (x)
#endif

typedef struct { Numbers keys[BLOCK][PARTS], values[BLOCK][PARTS]; } Page;

// e^x for x <= 0, to float32's precision. A NaN stays one.
INLINE Floats exponential(Floats x) {
    Bits tiny = (Bits)(x < -87);
    x = (Floats)((Bits)x & ~tiny);
    Floats shifted = x * 1.44269504f + 12582912, power = shifted - 12582912;  // rounded, in the low bits of `shifted`
    Floats r = x - power * 0.693359375f + power * 2.12194440e-4f;
    Floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * (Floats)(((Bits)shifted + 127) << 23 & ~tiny);
}

// Lane i of the result is the sum of rows[i], which are overwritten.
INLINE Floats sums_of(Floats *rows) {
    Bits even;
    EACH(i, LANES) even[i] = 2 * i;
    _Pragma("GCC unroll 4") for (int left = LANES / 2; left; left /= 2) EACH(i, left) rows[i] =
        __builtin_shuffle(rows[2 * i], rows[2 * i + 1], even) + __builtin_shuffle(rows[2 * i], rows[2 * i + 1], even + 1);
    return rows[0];
}

INLINE void prefetch(const Numbers *row) { EACH(line, sizeof(Number[SIZE]) / 64) __builtin_prefetch((char *)row + 64 * line); }

// The softmax runs along with the pages: what has been summed is scaled down whenever a higher score appears.
static void attend(const Numbers *q, const Page *pages, const long *table, long start, long end, float scale, Numbers *out) {
    Floats sums[GROUP][PARTS] = {0}, totals[GROUP] = {0};
    float highest[GROUP];
    EACH(g, GROUP) highest[g] = -INFINITY;
    for (long at = start / BLOCK * BLOCK; at < end; at += BLOCK) {
        const Page *page = pages + table[at / BLOCK] * HEADS;
        const Page *next = at + BLOCK < end ? pages + table[at / BLOCK + 1] * HEADS : page;
        const int first = start > at ? start - at : 0, last = end < at + BLOCK ? end - at : BLOCK;
        for (int g = 0; g < GROUP; g++) {
            Floats products[BLOCK] = {0}, sum[PARTS];
            union { Floats vectors[BLOCK / LANES]; float of[BLOCK]; } weight;
            EACH(t, BLOCK) {
                if (!g) prefetch(next->keys[t]);
                EACH(p, PARTS) products[t] += widen(q[g * PARTS + p]) * widen(page->keys[t][p]);
            }
            EACH(i, BLOCK / LANES) weight.vectors[i] = sums_of(products + i * LANES) * scale;
            for (int t = 0; t < first; t++) weight.of[t] = -INFINITY;
            for (int t = last; t < BLOCK; t++) weight.of[t] = -INFINITY;
            float top = highest[g];
            EACH(t, BLOCK) top = weight.of[t] > top ? weight.of[t] : top;
            Floats fade = exponential(highest[g] - top - (Floats){0});
            highest[g] = top, totals[g] *= fade;
            EACH(i, BLOCK / LANES) totals[g] += weight.vectors[i] = exponential(weight.vectors[i] - top);
            EACH(p, PARTS) sum[p] = sums[g][p] * fade;
            for (int t = first; t < last; t++) {
                if (g == GROUP / 2) prefetch(next->values[t]);
                EACH(p, PARTS) sum[p] += weight.of[t] * widen(page->values[t][p]);
            }
            EACH(p, PARTS) sums[g][p] = sum[p];
        }
    }
    for (int g = 0; g < GROUP; g++) {
        float total = 0;
        EACH(i, LANES) total += totals[g][i];
        EACH(p, PARTS) out[g * PARTS + p] = narrow(sums[g][p] / total);
    }
}

// q, k, v and out are contiguous [count, heads, SIZE]. `lengths` count the new token, whose key and value are stored
// here. Sequence i's pages are tables[i * width:], and a `window` of 0 is none.
void attention(const Numbers *q, const Numbers *k, const Numbers *v, Numbers *out, Page *pages, const long *tables,
               const long *lengths, long count, long width, long window, float scale, long threads) {
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (long task = 0; task < count * HEADS; task++) {
        const long *table = tables + task / HEADS * width, head = task % HEADS, end = lengths[task / HEADS];
        Page *newest = pages + table[(end - 1) / BLOCK] * HEADS + head;
        memcpy(newest->keys[(end - 1) % BLOCK], k + task * PARTS, sizeof(Number[SIZE]));
        memcpy(newest->values[(end - 1) % BLOCK], v + task * PARTS, sizeof(Number[SIZE]));
        long start = window && window < end ? end - window : 0;
        attend(q + task * GROUP * PARTS, pages + head, table, start, end, scale, out + task * GROUP * PARTS);
    }
}
