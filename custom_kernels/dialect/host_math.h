// The arithmetic primitives of every build for the host.
#pragma once

#define MSL_INLINE inline __attribute__((always_inline))
#define MSL_LIBM(name) __builtin_##name##f
#ifdef __clang__
#define MSL_UNROLL _Pragma("unroll")
#else
#define MSL_UNROLL _Pragma("GCC unroll 4")
#endif
// MLX aligns its CPU buffers to 8 bytes only.
#define MSL_VECTOR_ALIGNMENT(element, vector) (element)

namespace msl::detail {

MSL_INLINE int count_bits(unsigned long x) { return __builtin_popcountl(x); }
MSL_INLINE int leading_zeros(unsigned long x) { return x ? __builtin_clzl(x) : 64; }

// Within 3 ulp, flushing results below 2^-125 to zero. Unlike the C library's, it vectorises.
MSL_INLINE float fast_exp(float x) {
  const float shifted = x * 1.44269504f + 12582912.0f;  // the low bits now hold round(x / ln 2)
  const float n = shifted - 12582912.0f;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const float tail = 1.0f / 6 + r * (1.0f / 24 + r * (0.008357f + r * 0.0013928f));
  const float twice = 2.0f + r * (2.0f + r * (1.0f + 2.0f * r * tail));
  const float half_power = __builtin_bit_cast(float, (__builtin_bit_cast(unsigned, shifted) + 126) << 23);
  const unsigned under = -unsigned(x < -86.6f), over = -unsigned(x > 88.73f);
  const unsigned bits = __builtin_bit_cast(unsigned, twice * half_power);
  return __builtin_bit_cast(float, (bits & ~(under | over)) | (over & 0x7f800000));
}

MSL_INLINE float fast_log(float x) { return __builtin_logf(x); }
MSL_INLINE float reciprocal_root(float x) { return 1.0f / __builtin_sqrtf(x); }

}  // namespace msl::detail
