// SIMD vectors of this processor's width, at most 16 lanes. `Numbers` is the storage type: bfloat16 if BFLOAT16 is
// set, or else float32. Arithmetic is always in float32: `widen` and `narrow` convert.

#include <math.h>
#include <stdint.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifdef __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif
#define INLINE static inline __attribute__((always_inline))
#define VECTOR(type) type __attribute__((vector_size(LANES * sizeof(type)), aligned(sizeof(type)), may_alias))
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

typedef VECTOR(float) Floats;
typedef VECTOR(int32_t) Ints;
typedef VECTOR(uint32_t) Bits;

#if BFLOAT16
typedef VECTOR(uint16_t) Numbers;
// gcc 12 makes five instructions of each generic conversion, where one or two do.
#ifdef __AVX512F__
#define TO_32_BITS(x) (Bits) _mm512_cvtepu16_epi32((__m256i)(x))
#define TO_16_BITS(x) (Numbers) _mm512_cvtepi32_epi16((__m512i)(x))
#elif defined __AVX2__
#define TO_32_BITS(x) (Bits) _mm256_cvtepu16_epi32((__m128i)(x))
#endif
#ifndef TO_32_BITS
#define TO_32_BITS(x) __builtin_convertvector(x, Bits)
#endif
#ifndef TO_16_BITS
#define TO_16_BITS(x) __builtin_convertvector(x, Numbers)
#endif
INLINE Floats widen(Numbers x) { return (Floats)(TO_32_BITS(x) << 16); }
INLINE Numbers narrow(Floats x) { return TO_16_BITS(((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) >> 16 | (Bits)(x != x)); }
#else
typedef Floats Numbers;
#define widen(x) (x)
#define narrow(x) (x)
#endif

INLINE Floats all(float x) { return x - (Floats){0}; }
INLINE Floats choose(Ints which, Floats a, Floats b) { return (Floats)((Ints)a & which | (Ints)b & ~which); }

// Makes gcc hold x in a register at this point. With 16 registers, gcc 12 otherwise loads an operand again for each product.
#if LANES == 8
#define PIN(x) __asm__ volatile("" : "+x"(x))
#else
#define PIN(x)
#endif

INLINE Ints lane_numbers(void) {
    Ints numbers;
    EACH(i, LANES) numbers[i] = i;
    return numbers;
}

// The highest lane of x, in every lane.
INLINE Floats highest_lane(Floats x) {
    EACH(round, __builtin_ctz(LANES)) {
        Floats other = __builtin_shuffle(x, lane_numbers() ^ 1 << round);
        x = choose(other > x, other, x);
    }
    return x;
}

#if BFLOAT16 && defined __AVX512BF16__
#define HAS_PAIR_PRODUCTS 1
// Multiplies 32 bfloat16 numbers from each of a and b, and adds two products to each lane of `sums`.
INLINE Floats add_pair_products(Floats sums, const Numbers *a, const Numbers *b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_loadu_ps(a), (__m512bh)_mm512_loadu_ps(b));
}
#endif

// Lane i of the result is the sum of rows[i], which are overwritten.
INLINE Floats sums_of(Floats *rows) {
#if LANES == 8  // AVX's shuffles are slow across the halves of a vector, so only the last round crosses them
    EACH(round, 2) EACH(i, 4 >> round) {
        Floats a = rows[2 * i], b = rows[2 * i + 1];
        const Bits even = {0, 2, 8, 10, 4, 6, 12, 14};
        rows[i] = __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
    }
    const Bits low = {0, 1, 2, 3, 8, 9, 10, 11};
    return __builtin_shuffle(rows[0], rows[1], low) + __builtin_shuffle(rows[0], rows[1], low + 4);
#else
    Bits even;
    EACH(i, LANES) even[i] = 2 * i;
    EACH(round, __builtin_ctz(LANES)) EACH(i, LANES / 2 >> round) {
        Floats a = rows[2 * i], b = rows[2 * i + 1];
        rows[i] = __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
    }
    return rows[0];
#endif
}

// e^x for x <= 0, to float32's precision. NaN stays NaN. Returns 0 below -50, to avoid slow subnormal numbers.
INLINE Floats exponential(Floats x) {
    Floats shifted = x * 1.44269504f + 12582912, power = shifted - 12582912;  // adding 1.5 * 2^23 rounds to an integer
    Floats r = x - power * 0.693359375f + power * 2.12194440e-4f;
    Floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return choose(x < -50, all(0), series * (Floats)(((Bits)shifted + 127) << 23));
}

// tanh(x), to about 1e-7.
INLINE Floats hyperbolic_tangent(Floats x) {
    Floats power = exponential(choose(x < 0, x, -x) * 2), size = (1 - power) / (1 + power);
    return choose(x < 0, -size, size);
}
