// Convolutions and scans that update their sequences' states in place, in float32. recurrent.py defines both.
// There are `count` sequences of `length` tokens each. Sequence i has the state at `states + slots[i] * stride`.
// Compile-time: VALUES, a scan's value size. It and `channels` are multiples of 16.

#include "vectors.h"

#define ROW (VALUES / LANES)

// x and out are [tokens, channels], weight is [width, channels], and a state is [width - 1, channels].
void convolve(const Floats *x, const Floats *weight, Floats *out, float *states, const long *slots, long stride,
              long count, long length, long channels, long width, long threads) {
    const long row = channels / LANES, kept = width - 1;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (long sequence = 0; sequence < count; sequence++) {
        Floats *state = (Floats *)(states + slots[sequence] * stride);
        const Floats *own = x + sequence * length * row;
        // Counting the state's tokens first, input number `at` is:
#define INPUT(at) ((at) < kept ? state + (at) * row : own + ((at) - kept) * row)
        for (long token = 0; token < length; token++) {
            Floats *sums = out + (sequence * length + token) * row;
            for (long tap = 0; tap < width; tap++) {
                const Floats *input = INPUT(token + tap), *factors = weight + tap * row;
                for (long i = 0; i < row; i++) sums[i] = (tap ? sums[i] : all(0)) + input[i] * factors[i];
            }
        }
        for (long at = 0; at < kept; at++) {
            const Floats *input = INPUT(length + at);
            for (long i = 0; i < row; i++) state[at * row + i] = input[i];
        }
    }
}

INLINE float inverse_norm(const float *x, long size) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (long i = 0; i < size; i++) squares += x[i] * x[i];
    return 1 / sqrtf(squares + 1e-6f);
}

// q and k are [tokens, key_heads, keys], v and out are [tokens, heads, VALUES], and rate is [tokens, heads].
// decay is [tokens, heads, decays], where `decays` is 1 or `keys`. A state is [heads, keys, VALUES].
void scan(const float *q, const float *k, const Floats *v, const float *decay, const float *rate, Floats *out,
          float *states, const long *slots, long stride, long count, long length, long heads, long key_heads,
          long keys, long decays, long delta_rule, long threads) {
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads)
    for (long sequence = 0; sequence < count; sequence++)
        for (long head = 0; head < heads; head++) {
            Floats *state = (Floats *)(states + slots[sequence] * stride) + head * keys * ROW;
            for (long token = sequence * length; token < (sequence + 1) * length; token++) {
                const long at = token * heads + head, key_at = (token * key_heads + head / (heads / key_heads)) * keys;
                const float *query = q + key_at, *key = k + key_at, *kept = decay + at * decays;
                const long each_key = decays > 1;
                float q_scale = 1, k_scale = 1;
                Floats update[ROW], sums[ROW];
                EACH(i, ROW) sums[i] = all(0);
                if (delta_rule) {
                    q_scale = inverse_norm(query, keys) / sqrtf(keys), k_scale = inverse_norm(key, keys);
                    for (long j = 0; j < keys; j++)
                        EACH(i, ROW) sums[i] += state[j * ROW + i] * (key[j] * kept[j * each_key]);
                }
                EACH(i, ROW) update[i] = (v[at * ROW + i] - sums[i] * k_scale) * (rate[at] * k_scale), sums[i] = all(0);
                for (long j = 0; j < keys; j++) {
                    const float decayed = kept[j * each_key], written = key[j], read = query[j];
                    EACH(i, ROW) {
                        // A decode step waits for memory, so fetch the next head's state meanwhile.
                        if (length == 1) __builtin_prefetch(state + (keys + j) * ROW + i, 1, 2);
                        Floats value = state[j * ROW + i] * decayed + update[i] * written;
                        state[j * ROW + i] = value, sums[i] += value * read;
                    }
                }
                EACH(i, ROW) out[at * ROW + i] = sums[i] * q_scale;
            }
        }
}
