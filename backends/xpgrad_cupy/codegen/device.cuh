// What generated kernels share. It includes no header, since NVRTC ships with next to none.

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int THREADS = 256;
typedef unsigned long long slot;

// Neighbouring elements, which one instruction loads or stores.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

// Narrow elements come in whole words, or the compiler may load each by itself.
template <int N, class T>
INLINE Pack<T, N> load(const T* from) {
  if constexpr (sizeof(T) < 4 && sizeof(T) * N >= 4) {
    const auto words = *(const Pack<unsigned, sizeof(T) * N / 4>*)from;
    Pack<T, N> pack;
    UNROLL for (int n = 0; n < N; ++n) {
      const int bits = 8 * sizeof(T), start = n * bits;
      pack.at[n] = (T)(words.at[start / 32] >> start % 32 & (1u << bits) - 1);
    }
    return pack;
  } else {
    return *(const Pack<T, N>*)from;
  }
}

// Before Volta, a kernel that indexes its argument works on a copy of it.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#undef __grid_constant__
#define __grid_constant__
#endif

#ifdef __CUDA_ARCH__
extern __shared__ Pack<slot, 2> scratch[];

INLINE unsigned short to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

INLINE float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
#endif

// A kernel may be launched before the previous one has ended, which hides the time to start it.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE unsigned short to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7FC0 : (bits + (bits >> 16 & 1) + 0x7FFF) >> 16;
#endif
}

// For x from 1 to 2, where it needs none of the branches that a division has.
INLINE float reciprocal_near_one(float x) {
#ifdef __CUDA_ARCH__
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(x));
  return fmaf(guess, fmaf(-x, guess, 1), guess);
#else
  return 1 / x;
#endif
}

// These keep a NaN, and may give either of two zeros.
INLINE float reduce_maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

INLINE float reduce_minimum(float a, float b) { return -reduce_maximum(-a, -b); }

// Only integers have an atomic maximum. As integers, the bits of floats without a sign are in their
// order, and those with a sign in the opposite one. Neither number is NaN.
template <class T>
INLINE void atomic_maximum(T* at, T x) { atomicMax(at, x); }

INLINE void atomic_maximum(float* at, float x) {
  const unsigned bits = __float_as_uint(x);
  if ((int)bits >= 0) atomicMax((int*)at, (int)bits);
  else atomicMin((unsigned*)at, bits);
}

INLINE void atomic_maximum(double* at, double x) {
  const long long bits = __double_as_longlong(x);
  if (bits >= 0) atomicMax((long long*)at, bits);
  else atomicMin((slot*)at, (slot)bits);
}

// Combines `x` among the threads whose numbers differ only in the bits from LOW up to HIGH, which
// are powers of two. The first of them gets the results, and with EVERYONE the others do too.
template <int LOW, int HIGH, bool EVERYONE, class T, int N, class F>
INLINE void combine_lanes(T (&x)[N], F combine) {
  UNROLL for (int bit = LOW; bit < HIGH && bit < 32; bit *= 2) {
    UNROLL for (int n = 0; n < N; ++n) x[n] = combine(x[n], (T)__shfl_xor_sync(~0u, x[n], bit));
  }
  if constexpr (HIGH > 32 && HIGH > LOW) {
    constexpr int STEP = LOW > 32 ? LOW : 32;
    const int first = threadIdx.x & ~(HIGH - LOW);
    T* shared = (T*)scratch;
    __syncthreads();
    UNROLL for (int n = 0; n < N; ++n) shared[n * THREADS + threadIdx.x] = x[n];
    __syncthreads();
    if (!EVERYONE && first != threadIdx.x) return;
    UNROLL for (int n = 0; n < N; ++n) {
      x[n] = shared[n * THREADS + first];
      UNROLL for (int other = STEP; other < HIGH; other += STEP) {
        x[n] = combine(x[n], shared[n * THREADS + first + other]);
      }
    }
  }
}
