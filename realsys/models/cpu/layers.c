// Fused elementwise kernels: RMS norm, rotary embeddings, SwiGLU and softmax. Values are rounded to bfloat16 at the
// same points as in transformers' forward pass. A `width` counts elements, and is a multiple of 16.

#include <omp.h>

#include "vectors.h"

#define ROUNDED(x) widen(narrow(x))
#define ALONG(i, width) for (long i = 0; i < (width) / LANES; i++)
#define IN_PARALLEL _Pragma("omp parallel for schedule(static) num_threads(threads)")

INLINE float sum_of(Floats x) {
    float sum = 0;
    EACH(i, LANES) sum += x[i];
    return sum;
}

INLINE float norm_scale(const Numbers *x, long width, float eps) {
    Floats squares = {0};
    ALONG(i, width) squares += widen(x[i]) * widen(x[i]);
    return 1 / sqrtf(sum_of(squares) / width + eps);
}

void norm(const Numbers *x, const Numbers *weight, Numbers *out, long rows, long width, float eps, long threads) {
    IN_PARALLEL for (long row = 0; row < rows; row++) {
        long at = row * width / LANES;
        float scale = norm_scale(x + at, width, eps);
        ALONG(i, width) out[at + i] = narrow(ROUNDED(widen(x[at + i]) * scale) * widen(weight[i]));
    }
}

// Each thread adds to a row of its own in `weight_grads`.
void norm_back(const Numbers *x, const Numbers *weight, const Numbers *grad, Numbers *x_grad, Floats *weight_grads,
               long rows, long width, float eps, long threads) {
    IN_PARALLEL for (long row = 0; row < rows; row++) {
        long at = row * width / LANES;
        float scale = norm_scale(x + at, width, eps);
        Floats along = {0}, *sums = weight_grads + omp_get_thread_num() * width / LANES;
        ALONG(i, width) {
            Floats product = widen(grad[at + i]) * widen(x[at + i]) * scale;
            sums[i] += product, along += product * widen(weight[i]);
        }
        float shrink = sum_of(along) / width * scale;
        ALONG(i, width)
            x_grad[at + i] = narrow((widen(grad[at + i]) * widen(weight[i]) - widen(x[at + i]) * shrink) * scale);
    }
}

// x is [tokens, heads, 2 * width], and cos and sin are [tokens, 2 * width]. `back` selects the backward pass.
void rotate(const Numbers *x, const Numbers *cos, const Numbers *sin, Numbers *out, long tokens, long heads, long width,
            long back, long threads) {
    const long half = width / LANES;
    IN_PARALLEL for (long token = 0; token < tokens; token++)
        for (long head = 0; head < heads; head++) ALONG(i, width) {
            long at = (token * heads + head) * 2 * half + i, angle = token * 2 * half + i;
            Floats a = widen(x[at]), b = widen(x[at + half]), up = -widen(sin[angle]), down = widen(sin[angle + half]);
            out[at] = narrow(ROUNDED(a * widen(cos[angle])) + ROUNDED(b * (back ? down : up)));
            out[at + half] = narrow(ROUNDED(b * widen(cos[angle + half])) + ROUNDED(a * (back ? up : down)));
        }
}

// total += more. torch would first convert `more` to float32, in a slow pass of its own.
void add_to(Floats *total, const Numbers *more, long width, long threads) {
    IN_PARALLEL ALONG(i, width) total[i] += widen(more[i]);
}

INLINE Floats sigmoid(Floats x) {
    Floats small = exponential(choose(x < 0, x, -x));
    return choose(x < 0, small, all(1)) / (1 + small);
}

// silu(gates) * ups
void gate(const Numbers *gates, const Numbers *ups, Numbers *out, long width, long threads) {
    IN_PARALLEL ALONG(i, width) out[i] = narrow(ROUNDED(widen(gates[i]) * sigmoid(widen(gates[i]))) * widen(ups[i]));
}

// In place: `gates` and `ups` become their gradients, and `grad` becomes the forward result.
void gate_back(Numbers *gates, Numbers *ups, Numbers *grad, long width, long threads) {
    IN_PARALLEL ALONG(i, width) {
        Floats x = widen(gates[i]), up = widen(ups[i]), out_grad = widen(grad[i]), open = sigmoid(x);
        Floats silu = ROUNDED(x * open);
        gates[i] = narrow(out_grad * up * open * (1 + x * (1 - open)));
        ups[i] = narrow(out_grad * silu), grad[i] = narrow(silu * up);
    }
}

// `powers`, which may alias `logits`, gets e^z, where z = (logit - highest) / temperature.
// `stats` gets three numbers for each row: the highest logit, and the sums of e^z and of z * e^z.
void softmax(const Floats *logits, Numbers *powers, float *stats, long rows, long width, float temperature,
             long threads) {
    IN_PARALLEL for (long row = 0; row < rows; row++) {
        const Floats *x = logits + row * width / LANES;
        Numbers *out = powers + row * width / LANES;
        Floats tops = all(-INFINITY), totals = {0}, moments = {0};
        ALONG(i, width) tops = choose(x[i] > tops, x[i], tops);
        float top = -INFINITY;
        EACH(i, LANES) top = tops[i] > top ? tops[i] : top;
        // Sum in blocks of 64, since a small term added straight to a large sum is rounded away.
        for (long start = 0; start < width / LANES; start += 64) {
            Floats total = {0}, moment = {0};
            for (long i = start; i < start + 64 && i < width / LANES; i++) {
                Floats z = (x[i] - top) * (1 / temperature), power = exponential(z);
                __builtin_prefetch(x + width / LANES + i, 0, 2);
                out[i] = narrow(power), total += power, moment += z * power;
            }
            totals += total, moments += moment;
        }
        stats[3 * row] = top, stats[3 * row + 1] = sum_of(totals), stats[3 * row + 2] = sum_of(moments);
    }
}
