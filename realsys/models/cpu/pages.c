// Attention for one new token of each sequence, straight from the pages of the KV cache. torch would gather them
// into a padded copy first, repeating a group's shared prompt for each of its samples.
//
// Compile-time constants: BLOCK (tokens per page), HEADS (KV heads), GROUP (query heads per KV head), KEY_SIZE,
// VALUE_SIZE and WIDTH. A token's row of WIDTH numbers starts with its value and ends with its key. With latent
// attention, the two overlap. BLOCK and the sizes are multiples of 16.

#include <string.h>

#include "vectors.h"

enum { KEY_PARTS = KEY_SIZE / LANES, PARTS = VALUE_SIZE / LANES, KEY_START = (WIDTH - KEY_SIZE) / LANES };

typedef struct { Numbers rows[BLOCK][WIDTH / LANES]; } Page;

// One of the 2 * BLOCK pieces of a page. Prefetching into the L2 cache, not L1, makes the kernel a fifth faster.
INLINE void prefetch(const Page *page, int piece) {
    enum { BYTES = sizeof(Page) / (2 * BLOCK) };
    EACH(line, (BYTES + 63) / 64) __builtin_prefetch((char *)page + piece * BYTES + 64 * line, 0, 2);
}

// Online softmax over the pages: the running sums are rescaled whenever a higher score appears. A sink is the first
// score.
static void attend(const Numbers *q, const float *sinks, const Page *pages, const long *table, long start, long end,
                   float scale, float cap, Numbers *out) {
    Floats sums[GROUP][PARTS] = {0}, totals[GROUP] = {0};
    float highest[GROUP];
    EACH(g, GROUP) highest[g] = sinks ? sinks[g] : -INFINITY, totals[g][0] = sinks ? 1 : 0;
    for (long at = start / BLOCK * BLOCK; at < end; at += BLOCK) {
        const Page *page = pages + table[at / BLOCK] * HEADS;
        const Page *next = at + BLOCK < end ? pages + table[at / BLOCK + 1] * HEADS : page;
        const int first = start > at ? start - at : 0, last = end < at + BLOCK ? end - at : BLOCK;
        for (int g = 0; g < GROUP; g++) {
            Floats products[BLOCK] = {0}, sum[PARTS];
            union { Floats vectors[BLOCK / LANES]; float of[BLOCK]; } weight;
            EACH(t, BLOCK) {
                if (!g) prefetch(next, t);
                EACH(p, KEY_PARTS) products[t] += widen(q[g * KEY_PARTS + p]) * widen(page->rows[t][KEY_START + p]);
            }
            EACH(i, BLOCK / LANES) weight.vectors[i] = sums_of(products + i * LANES) * scale;
            if (cap) EACH(i, BLOCK / LANES) weight.vectors[i] = hyperbolic_tangent(weight.vectors[i] / cap) * cap;
            for (int t = 0; t < first; t++) weight.of[t] = -INFINITY;
            for (int t = last; t < BLOCK; t++) weight.of[t] = -INFINITY;
            float top = highest[g];
            EACH(t, BLOCK) top = weight.of[t] > top ? weight.of[t] : top;
            Floats rescale = exponential(all(highest[g] - top));
            highest[g] = top, totals[g] *= rescale;
            EACH(i, BLOCK / LANES) totals[g] += weight.vectors[i] = exponential(weight.vectors[i] - top);
            EACH(p, PARTS) sum[p] = sums[g][p] * rescale;
            for (int t = first; t < last; t++) {
                if (g == GROUP / 2) prefetch(next, BLOCK + t);
                EACH(p, PARTS) sum[p] += weight.of[t] * widen(page->rows[t][p]);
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

// q, k, v and out are contiguous [count, heads, size]. `lengths` count the new token, whose key and value are stored
// here first, so that one sequence may have several new tokens.
// Sequence i's pages are tables[i * width:]. `sinks` may be null, and a `window` or `cap` of 0 means none.
void attention(const Numbers *q, const Numbers *k, const Numbers *v, const float *sinks, Numbers *out, Page *pages,
               const long *tables, const long *lengths, long count, long width, long window, float scale, float cap,
               long threads) {
    for (long task = 0; task < count * HEADS; task++) {
        const long last = lengths[task / HEADS] - 1;
        Page *newest = pages + tables[task / HEADS * width + last / BLOCK] * HEADS + task % HEADS;
        memcpy(newest->rows[last % BLOCK], v + task * PARTS, sizeof(Numbers[PARTS]));
        memcpy(newest->rows[last % BLOCK] + KEY_START, k + task * KEY_PARTS, sizeof(Numbers[KEY_PARTS]));
    }
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (long task = 0; task < count * HEADS; task++) {
        const long *table = tables + task / HEADS * width, head = task % HEADS, end = lengths[task / HEADS];
        long start = window && window < end ? end - window : 0;
        attend(q + task * GROUP * KEY_PARTS, sinks ? sinks + head * GROUP : NULL, pages + head, table, start, end, scale,
               cap, out + task * GROUP * PARTS);
    }
}
