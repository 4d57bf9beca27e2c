// Attention for one new token of each sequence, straight from the pages of the KV cache. torch would gather them
// into a padded copy first, repeating a group's shared prompt for each of its samples.
//
// Pages that several sequences share are read once for all their queries, as a matrix product. Each sequence then
// merges those partial results by their highest scores, and goes on over its own pages.
//
// Compile-time constants: BLOCK (tokens per page), HEADS (KV heads), GROUP (query heads per KV head), KEY_SIZE,
// VALUE_SIZE and WIDTH. A token's row of WIDTH numbers starts with its value and ends with its key. With latent
// attention, the two overlap. BLOCK and the sizes are multiples of 16.

#include <string.h>

#include "vectors.h"

enum { KEY_PARTS = KEY_SIZE / LANES, PARTS = VALUE_SIZE / LANES, KEY_START = (WIDTH - KEY_SIZE) / LANES };
// A tile of the shared pages' products has ROWS x VECTORS sums, which fill the registers. Each lane is a query.
enum { VECTORS = LANES == 8 ? 3 : 2, QUERIES = VECTORS * LANES, ROWS = LANES == 16 ? 8 : 4 };

// The queries whose sums of values fit in the registers together.
enum { FITTING = 2 * ROWS / PARTS, TOGETHER = FITTING < 1 ? 1 : FITTING < GROUP ? FITTING : GROUP };
// The next page is prefetched in a piece for each token of each pass over this one. Bursts would stall the core.
enum { PIECES = (GROUP + (GROUP + TOGETHER - 1) / TOGETHER) * BLOCK };

typedef struct { Numbers rows[BLOCK][WIDTH / LANES]; } Page;
typedef struct { Floats rows[BLOCK][WIDTH / LANES]; } WidePage;

// The sequences order[first:last] share the pages table[start:end]. `offset` counts the sequences of earlier spans.
typedef struct { long first, last, start, end, offset; } Span;
// A query's softmax so far. `total` and `sums` are relative to the highest score.
typedef struct { Floats sums[PARTS]; float highest, total, unused[14]; } Partial;

// One of a page's `pieces`. Prefetching into the L2 cache, not L1, makes the kernel a fifth faster.
INLINE void prefetch(const Page *page, int piece, int pieces) {
    const int bytes = (sizeof(Page) + pieces - 1) / pieces;
    EACH(line, (bytes + 63) / 64) __builtin_prefetch((char *)page + piece * bytes + 64 * line, 0, 2);
}

// A page in float32, converted once for all queries.
INLINE const WidePage *widened(const Page *page, WidePage *scratch) {
    if (!BFLOAT16) return (const WidePage *)page;
    for (int t = 0; t < BLOCK; t++) EACH(p, WIDTH / LANES) scratch->rows[t][p] = widen(page->rows[t][p]);
    return scratch;
}

INLINE Floats capped(Floats scores, float cap) {
    if (cap) scores = hyperbolic_tangent(scores / cap) * cap;
    return scores;
}

// tile[r] += a[r * step] * line
INLINE void add_outer_product(Floats tile[ROWS][VECTORS], const float *a, long step, const Floats *line, int vectors) {
    Floats held[VECTORS];
    EACH(v, vectors) {
        held[v] = line[v];
        PIN(held[v]);
    }
    EACH(r, ROWS) EACH(v, vectors) tile[r][v] += a[r * step] * held[v];
}

// `count` queries, which fit in `vectors`, over the whole pages table[start:end].
INLINE void attend_shared(const Numbers *const *q, int count, int vectors, const Page *pages, const long *table,
                          long start, long end, float scale, float cap, Partial *out) {
    Floats queries[KEY_SIZE][VECTORS] = {0}, sums[VALUE_SIZE][VECTORS] = {0}, highest[VECTORS], totals[VECTORS] = {0};
    WidePage scratch;
    for (int j = 0; j < count; j++)
        for (int p = 0; p < KEY_PARTS; p++) {
            const Floats part = widen(q[j][p]) * scale;
            EACH(i, LANES) queries[p * LANES + i][j / LANES][j % LANES] = part[i];
        }
    EACH(v, VECTORS) highest[v] = all(-INFINITY);
    for (long at = start; at < end; at++) {
        const float(*rows)[WIDTH] = (const void *)widened(pages + table[at] * HEADS, &scratch);
        const Page *next = pages + table[at + 1 < end ? at + 1 : at] * HEADS;
        Floats weights[BLOCK][VECTORS], rescale[VECTORS];
        for (int top = 0; top < BLOCK; top += ROWS) {
            Floats tile[ROWS][VECTORS] = {0};
            EACH(piece, 2 * ROWS) prefetch(next, 2 * top + piece, 2 * BLOCK);
            for (int i = 0; i < KEY_SIZE; i++)
                add_outer_product(tile, rows[top] + KEY_START * LANES + i, WIDTH, queries[i], vectors);
            EACH(r, ROWS) EACH(v, vectors) weights[top + r][v] = tile[r][v];
        }
        for (int v = 0; v < vectors; v++) {
            Floats top = highest[v];
            for (int t = 0; t < BLOCK; t++) {
                weights[t][v] = capped(weights[t][v], cap);
                top = choose(weights[t][v] > top, weights[t][v], top);
            }
            rescale[v] = exponential(highest[v] - top);
            highest[v] = top, totals[v] *= rescale[v];
            for (int t = 0; t < BLOCK; t++) totals[v] += weights[t][v] = exponential(weights[t][v] - top);
        }
        for (int top = 0; top < VALUE_SIZE; top += ROWS) {
            Floats tile[ROWS][VECTORS];
            EACH(r, ROWS) EACH(v, vectors) tile[r][v] = sums[top + r][v] * rescale[v];
#pragma GCC unroll 1
            for (int t = 0; t < BLOCK; t++) add_outer_product(tile, rows[t] + top, 1, weights[t], vectors);
            EACH(r, ROWS) EACH(v, vectors) sums[top + r][v] = tile[r][v];
        }
    }
    for (int j = 0; j < count; j++) {
        out[j].highest = highest[j / LANES][j % LANES], out[j].total = totals[j / LANES][j % LANES];
        for (int i = 0; i < VALUE_SIZE; i++) out[j].sums[i / LANES][i % LANES] = sums[i][j / LANES][j % LANES];
    }
}

INLINE void merge(Partial *into, const Partial *other) {
    const float top = into->highest > other->highest ? into->highest : other->highest;
    const float own = exponential(all(into->highest - top))[0], theirs = exponential(all(other->highest - top))[0];
    into->highest = top, into->total = into->total * own + other->total * theirs;
    EACH(p, PARTS) into->sums[p] = into->sums[p] * own + other->sums[p] * theirs;
}

// The scores of one query with LANES keys of a page, from `top` on. Prefetches a piece of `next` for each key.
INLINE Floats score(const Numbers *q, const Page *page, int top, const Page *next, int piece) {
    Floats products[LANES] = {0};
    EACH(t, LANES) {
        const Numbers *key = page->rows[top + t] + KEY_START;
        prefetch(next, piece + t, PIECES);
#if HAS_PAIR_PRODUCTS && KEY_SIZE % 32 == 0
        EACH(p, KEY_PARTS / 2) products[t] = add_pair_products(products[t], q + 2 * p, key + 2 * p);
#else
        EACH(p, KEY_PARTS) products[t] += widen(q[p]) * widen(key[p]);
#endif
    }
    return sums_of(products);
}

// Online softmax over one sequence's tokens from `start` to `end`, going on from `state`. The running sums are
// rescaled whenever a higher score appears. Each stage runs for all queries, so that their latencies overlap.
// `following` is prefetched during the last page.
static void attend(const Numbers *q, Partial *state, const Page *pages, const long *table, long start, long end,
                   float scale, float cap, Numbers *out, const Page *following) {
    Floats totals[GROUP] = {0};
    EACH(g, GROUP) totals[g][0] = state[g].total;
    for (long at = start / BLOCK * BLOCK; at < end; at += BLOCK) {
        const Page *page = pages + table[at / BLOCK] * HEADS;
        const Page *next = at + BLOCK < end ? pages + table[at / BLOCK + 1] * HEADS : following;
        const int first = start > at ? start - at : 0, last = end < at + BLOCK ? end - at : BLOCK;
        Floats weights[GROUP][BLOCK / LANES], rescale[GROUP];
#pragma GCC unroll 1
        for (int g = 0; g < GROUP; g++)
#pragma GCC unroll 1
            for (int top = 0; top < BLOCK; top += LANES)
                weights[g][top / LANES] = score(q + g * KEY_PARTS, page, top, next, g * BLOCK + top) * scale;
        for (int g = 0; g < GROUP; g++) {
            Floats *own = weights[g], top = all(state[g].highest);
            EACH(i, BLOCK / LANES) {
                const Ints t = lane_numbers() + i * LANES;
                own[i] = choose((t < first) | (t >= last), all(-INFINITY), capped(own[i], cap));
                top = choose(own[i] > top, own[i], top);
            }
            top = highest_lane(top), rescale[g] = exponential(state[g].highest - top);
            state[g].highest = top[0], totals[g] *= rescale[g];
            EACH(i, BLOCK / LANES) totals[g] += own[i] = exponential(own[i] - top);
        }
        for (int from = 0; from < GROUP; from += TOGETHER) {
            Floats sums[TOGETHER][PARTS];
#define EACH_QUERY(j) EACH(j, TOGETHER) if (GROUP % TOGETHER == 0 || from + j < GROUP)
            EACH_QUERY(j) EACH(p, PARTS) sums[j][p] = state[from + j].sums[p] * rescale[from + j];
            for (int t = first; t < last; t++) {
                prefetch(next, (GROUP + from / TOGETHER) * BLOCK + t, PIECES);
                EACH(p, PARTS) EACH_QUERY(j) sums[j][p] += ((float *)weights[from + j])[t] * widen(page->rows[t][p]);
            }
            EACH_QUERY(j) EACH(p, PARTS) state[from + j].sums[p] = sums[j][p];
        }
    }
    for (int g = 0; g < GROUP; g++) {
        float total = 0;
        EACH(i, LANES) total += totals[g][i];
        EACH(p, PARTS) out[g * PARTS + p] = narrow(state[g].sums[p] / total);
    }
}

// q, k, v and out are contiguous [count, heads, size]. `lengths` count the new token, whose key and value are stored
// here first, so that one sequence may have several new tokens.
// Sequence i's pages are tables[i * width:]. `sinks` may be null, and a `window` or `cap` of 0 means none.
// A sequence's spans are listed in the order of their pages. `partials` has room for each query of each span.
void attention(const Numbers *q, const Numbers *k, const Numbers *v, const float *sinks, Numbers *out, Page *pages,
               const long *tables, const long *lengths, long count, long width, const long *order, const Span *spans,
               long span_count, Partial *partials, long window, float scale, float cap, long threads) {
    for (long task = 0; task < count * HEADS; task++) {
        const long last = lengths[task / HEADS] - 1;
        Page *newest = pages + tables[task / HEADS * width + last / BLOCK] * HEADS + task % HEADS;
        memcpy(newest->rows[last % BLOCK], v + task * PARTS, sizeof(Numbers[PARTS]));
        memcpy(newest->rows[last % BLOCK] + KEY_START, k + task * KEY_PARTS, sizeof(Numbers[KEY_PARTS]));
    }
#pragma omp parallel num_threads(threads)
    {
        for (const Span *span = spans; span < spans + span_count; span++) {
            const long queries = (span->last - span->first) * GROUP, tiles = (queries + QUERIES - 1) / QUERIES;
#pragma omp for schedule(dynamic) nowait
            for (long task = 0; task < HEADS * tiles; task++) {
                const long head = task / tiles, first = task % tiles * QUERIES;
                const Numbers *tile[QUERIES];
                int size = 0;
                for (long j = first; j < queries && size < QUERIES; j++)
                    tile[size++] = q + ((order[span->first + j / GROUP] * HEADS + head) * GROUP + j % GROUP) * KEY_PARTS;
                const long *table = tables + order[span->first] * width;
                Partial *to = partials + span->offset * HEADS * GROUP + head * queries + first;
                if (VECTORS > 2 && size <= 2 * LANES)
                    attend_shared(tile, size, 2, pages + head, table, span->start, span->end, scale, cap, to);
                else attend_shared(tile, size, VECTORS, pages + head, table, span->start, span->end, scale, cap, to);
            }
        }
#pragma omp barrier
#pragma omp for schedule(guided)
        for (long task = 0; task < count * HEADS; task++) {
            const long place = task / HEADS, head = task % HEADS, sequence = order[place], end = lengths[sequence];
            long start = window && window < end ? end - window : 0;
            Partial state[GROUP] = {0};  // a sink is the first score
            EACH(g, GROUP) state[g].highest = sinks ? sinks[head * GROUP + g] : -INFINITY, state[g].total = !!sinks;
            for (const Span *span = spans; span < spans + span_count; span++)
                if (span->first <= place && place < span->last) {
                    const long at = span->offset * HEADS + head * (span->last - span->first) + place - span->first;
                    for (int g = 0; g < GROUP; g++) merge(state + g, partials + at * GROUP + g);
                    start = span->end * BLOCK;
                }
            const long at = (sequence * HEADS + head) * GROUP;
            // Where the next task probably starts: at the next head, or at the same place in the next sequence.
            const long then = order[task + 1 < count * HEADS ? (task + 1) / HEADS : place];
            const Page *following = pages + tables[then * width + start / BLOCK] * HEADS + (head + 1) % HEADS;
            attend(q + at * KEY_PARTS, state, pages + head, tables + sequence * width, start, end, scale, cap,
                   out + at * PARTS, following);
        }
    }
}
