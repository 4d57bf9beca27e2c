// Attention over a prefix tree in depth-first order, forward and backward. Copies no keys, stores no scores.
//
// Each SIMD lane holds one query of a tile. So a softmax needs no sum across lanes, and keys and values are read in
// place. Compile-time constants: HEADS (KV heads), GROUP (query heads per KV head), and SIZE (the head size, a multiple
// of 16). Tensors are contiguous [tokens, heads, SIZE], and keys and values are always float32.

#include "vectors.h"

#define NOINLINE static __attribute__((noinline))  // so that the function's loops get all the registers

enum { WIDE = LANES == 16 ? 4 : 2, ROWS = WIDE * LANES, KEYS = 48, PARTS = SIZE / LANES, STEP = HEADS * SIZE };
enum { HEIGHT = LANES == 8 ? 6 : 4 };  // a product keeps HEIGHT x WIDE sums in registers

// A token: its index in its sequences, the end of the tokens that attend to it, the first token of its branch, and the
// token before that branch, or -1.
typedef struct { int32_t depth, end, start, parent; } Node;
typedef Floats Line[WIDE];  // a number for each of a tile's queries

typedef struct {
    long rows, place[ROWS];  // each query's flat index in [tokens, query heads]
    const Node *nodes;
    long first, last, shallowest;  // the tile's first and last token, and the least of `reach`
    union { Ints vectors[WIDE]; int32_t of[ROWS]; } token, reach;  // `reach` is the least depth in a query's window
} Tile;

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }

// The tile of queries for one KV head, from the `row`-th on. A partial tile repeats its last query.
static Tile tile_at(const Node *nodes, long tokens, long past, long row, long head, long window) {
    Tile tile = {least(ROWS, tokens * GROUP - row), .nodes = nodes, .first = row / GROUP, .shallowest = tokens};
    for (long r = 0; r < ROWS; r++) {
        long at = row + least(r, tile.rows - 1), token = tile.last = at / GROUP;
        tile.place[r] = ((token - past) * HEADS + head) * GROUP + at % GROUP;
        tile.token.of[r] = token, tile.reach.of[r] = nodes[token].depth + 1 - window;
        tile.shallowest = least(tile.shallowest, tile.reach.of[r]);
    }
    return tile;
}

// The first key of `token`'s branch that is in some query's window.
INLINE long first_key(const Tile *tile, long token) {
    return most(tile->nodes[token].start, token - (tile->nodes[token].depth - tile->shallowest));
}

// A tile's queries attend to tokens of the tile, and to the prefix of its first token, which holds that of any other.
// This goes over those keys in blocks, one branch after another towards the root.
#define EACH_BLOCK(tile, at, count) \
    for (long token = tile->first, to = tile->last + 1; token >= 0; to = 1 + (token = tile->nodes[token].parent)) \
        for (long at = first_key(tile, token), count; (count = least(KEYS, to - at)) > 0; at += KEYS)

INLINE Ints sees(const Tile *tile, int key, int w) {
    const Ints token = tile->token.vectors[w];
    return (token >= key) & (token < tile->nodes[key].end) & (tile->reach.vectors[w] <= tile->nodes[key].depth);
}

#define EACH_VECTOR(w) EACH(w, WIDE) if (width % WIDE == 0 || left + w < width)

// c[m] (+)= the sum over i of a[m * a_row + i * a_step] * b[i], for rows of `width` vectors. Sums stay in registers.
INLINE void multiply(Floats *c, long c_row, int add, long rows, const float *a, long a_row, long a_step,
                     const Floats *b, long depth, int width) {
    for (int left = 0; left < width; left += WIDE)
        for (long top = 0; top < rows; top += HEIGHT) {
            Floats sums[HEIGHT][WIDE], line[WIDE];
            EACH(m, HEIGHT) EACH(w, WIDE) sums[m][w] = all(0);
            for (long i = 0; i < depth; i++) {
                EACH_VECTOR(w) {
                    line[w] = b[i * width + left + w];
                    PIN(line[w]);
                }
                EACH(m, HEIGHT) EACH_VECTOR(w) {
                    sums[m][w] += a[least(top + m, rows - 1) * a_row + i * a_step] * line[w];
                }
            }
            EACH(m, HEIGHT) EACH(w, WIDE) if (top + m < rows && left + w < width) {
                Floats *to = c + (top + m) * c_row + left + w;
                if (add) *to += sums[m][w];
                else *to = sums[m][w];
            }
        }
}

// Each key's product with each query.
NOINLINE void dots(Line *out, const float *keys, long count, Line *queries) {
    multiply(*out, WIDE, 0, count, keys, STEP, 1, *queries, SIZE, WIDE);
}

NOINLINE void soft_cap(Line *scores, long count, float cap) {
    for (long j = 0; j < count; j++) EACH(w, WIDE) scores[j][w] = hyperbolic_tangent(scores[j][w] * (1 / cap)) * cap;
}

NOINLINE void add_to_queries(Line *out, const float *keys, long count, Line *weights) {
    multiply(*out, WIDE, 1, SIZE, keys, 1, STEP, *weights, count, WIDE);
}

NOINLINE void add_to_keys(float *out, long count, Line *weights, Floats *queries, long rows) {
    multiply((Floats *)out, STEP / LANES, 1, count, (float *)weights, ROWS, 1, queries, rows, PARTS);
}

// Transposes a matrix of `rows` rows of `width` vectors.
NOINLINE void transpose(const Floats *from, int rows, int width, Floats *to) {
    Ints low;
    EACH(i, LANES) low[i] = i / 2 + i % 2 * LANES;
    for (int top = 0; top < rows; top += LANES)
        for (int w = 0; w < width; w++) {
            Floats a[LANES], b[LANES];
            EACH(i, LANES) a[i] = from[(top + i) * width + w];
            EACH(round, __builtin_ctz(LANES)) {
                EACH(i, LANES) b[i] = __builtin_shuffle(a[i / 2], a[i / 2 + LANES / 2], low + i % 2 * LANES / 2);
                EACH(i, LANES) a[i] = b[i];
            }
            EACH(i, LANES) to[(w * LANES + i) * (rows / LANES) + top / LANES] = a[i];
        }
}

NOINLINE void load(const Tile *tile, const Numbers *from, float scale, Floats *rows, Line *lines) {
    for (long r = 0; r < ROWS; r++)
        EACH(p, PARTS) rows[r * PARTS + p] = widen(from[tile->place[r] * PARTS + p]) * scale;
    transpose(rows, ROWS, PARTS, *lines);
}

NOINLINE void store(const Tile *tile, Line *lines, float scale, Floats *rows, Numbers *to) {
    transpose(*lines, SIZE, WIDE, rows);
    for (long r = 0; r < tile->rows; r++)
        EACH(p, PARTS) to[tile->place[r] * PARTS + p] = narrow(rows[r * PARTS + p] * scale);
}

// Online softmax: the running sums are rescaled whenever a higher score appears. A sink is the first score.
static void tile_forward(const Tile *tile, const Numbers *q, const float *k, const float *v, const float *sinks,
                         Numbers *out, float *norms, float scale, float cap) {
    _Alignas(64) Floats rows[ROWS * PARTS];
    _Alignas(64) Line queries[SIZE], sums[SIZE] = {0}, scores[KEYS], highest, total = {0};
    load(tile, q, scale, rows, queries);
    EACH(w, WIDE) highest[w] = all(-1e30f);
    for (long r = 0; sinks && r < ROWS; r++)
        ((float *)highest)[r] = sinks[tile->place[r] % (HEADS * GROUP)], ((float *)total)[r] = 1;
    EACH_BLOCK(tile, at, count) {
        dots(scores, k + at * STEP, count, queries);
        if (cap) soft_cap(scores, count, cap);
        for (int w = 0; w < WIDE; w++) {
            Floats top = highest[w];
            for (long j = 0; j < count; j++) {
                Floats score = scores[j][w] = choose(sees(tile, at + j, w), scores[j][w], all(-INFINITY));
                top = choose(score > top, score, top);
            }
            Floats rescale = exponential(highest[w] - top), sum = total[w] * rescale;
            for (long j = 0; j < count; j++) sum += scores[j][w] = exponential(scores[j][w] - top);
            for (long d = 0; d < SIZE; d++) sums[d][w] *= rescale;
            highest[w] = top, total[w] = sum;
        }
        add_to_queries(sums, v + at * STEP, count, scores);
    }
    for (long d = 0; d < SIZE; d++) EACH(w, WIDE) sums[d][w] *= 1 / total[w];
    store(tile, sums, 1, rows, out);
    for (long r = 0; r < tile->rows; r++) norms[tile->place[r]] = ((float *)highest)[r] + logf(((float *)total)[r]);
}

static void tile_backward(const Tile *tile, const Numbers *q, const float *k, const float *v, const Numbers *out,
                          const float *norms, const Numbers *grad, Numbers *q_grad, float *k_grad, float *v_grad,
                          float scale, float cap) {
    _Alignas(64) Floats q_rows[ROWS * PARTS], grad_rows[ROWS * PARTS];
    _Alignas(64) Line queries[SIZE], grads[SIZE], sums[SIZE], weights[KEYS], d_scores[KEYS], norm, mean = {0};
    load(tile, out, 1, q_rows, sums);
    load(tile, q, scale, q_rows, queries);
    load(tile, grad, 1, grad_rows, grads);
    for (long d = 0; d < SIZE; d++) EACH(w, WIDE) mean[w] += sums[d][w] * grads[d][w], sums[d][w] = all(0);
    for (long r = 0; r < ROWS; r++) ((float *)norm)[r] = norms[tile->place[r]];
    EACH_BLOCK(tile, at, count) {
        dots(weights, k + at * STEP, count, queries);
        dots(d_scores, v + at * STEP, count, grads);
        if (cap) soft_cap(weights, count, cap);
        for (long j = 0; j < count; j++) EACH(w, WIDE) {
            Floats score = weights[j][w];
            weights[j][w] = choose(sees(tile, at + j, w), exponential(score - norm[w]), all(0));
            d_scores[j][w] = weights[j][w] * (d_scores[j][w] - mean[w]);
            if (cap) d_scores[j][w] *= 1 - score * score * (1 / (cap * cap));
        }
        add_to_keys(v_grad + at * STEP, count, weights, grad_rows, tile->rows);
        add_to_keys(k_grad + at * STEP, count, d_scores, q_rows, tile->rows);
        add_to_queries(sums, k + at * STEP, count, d_scores);
    }
    store(tile, sums, scale, q_rows, q_grad);
}

// Without `grad`, the forward pass: writes `out`, and each query's log-sum-exp to `norms`. With it, the backward pass.
// A head's tiles are split round-robin into `shares`. Each share accumulates into its own copy of k_grad and v_grad, so
// that no two threads write to one address.
// `sinks` may be null, and a `cap` of 0 means no soft cap. The first `past` tokens have keys and values, but no queries.
void trees(const Numbers *q, const float *k, const float *v, const float *sinks, Numbers *out, float *norms,
           const Numbers *grad, Numbers *q_grad, float *k_grad, float *v_grad, const Node *nodes, long tokens,
           long past, long window, float scale, float cap, long shares, long threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long task = 0; task < HEADS * shares; task++) {
        const long head = task / shares, share = task % shares, at = head * SIZE, own = share * tokens * STEP + at;
        for (long row = past * GROUP + share * ROWS; row < tokens * GROUP; row += shares * ROWS) {
            const Tile tile = tile_at(nodes, tokens, past, row, head, window);
            if (!grad) tile_forward(&tile, q, k + at, v + at, sinks, out, norms, scale, cap);
            else tile_backward(&tile, q, k + at, v + at, out, norms, grad, q_grad, k_grad + own, v_grad + own, scale, cap);
        }
    }
}
