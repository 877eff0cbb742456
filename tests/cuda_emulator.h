// Enough of CUDA to run a generated kernel on the CPU: a block's threads are fibres on one core.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads)

static struct { unsigned x; } threadIdx, blockIdx;
static void* scratch;

template <class To, class From> static To reinterpreted(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
#define __uint_as_float reinterpreted<float, unsigned>
#define __float_as_uint reinterpreted<unsigned, float>
#define __double_as_longlong reinterpreted<long long, double>
#define __longlong_as_double reinterpreted<double, unsigned long long>
#define __threadfence_system()
static unsigned short to_float16(float x) { return reinterpreted<unsigned short>((_Float16)x); }
static float from_float16(unsigned short x) { return reinterpreted<_Float16>(x); }
template <class T> static void atomicAdd(T* at, T x) { *at += x; }
template <class T> static void atomicMax(T* at, T x) { *at = *at > x ? *at : x; }
template <class T> static void atomicMin(T* at, T x) { *at = *at < x ? *at : x; }

static jmp_buf scheduler, fibres[256];
static int turns[256];
static void (*entry)();

static void __syncthreads() {
  ++turns[threadIdx.x];
  if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, 1);
}

template <class T> static T __shfl_xor_sync(unsigned, T x, int bit) {
  static T offered[256];
  offered[threadIdx.x] = x;
  __syncthreads();
  x = offered[threadIdx.x ^ bit];
  __syncthreads();
  return x;
}

// Runs `entry` for every block. It gives 1 if the threads of one meet at different barriers, and 2
// if one writes past the shared memory that it asked for.
static int run_blocks(unsigned blocks, unsigned shared_bytes) {
  static char stacks[256][1 << 16];
  alignas(16) static char shared[1 << 17];
  static bool started, done[256];
  static int waiting;
  scratch = shared;
  for (threadIdx.x = 0; !started && threadIdx.x < 256; ++threadIdx.x) {
    static ucontext_t fibre;
    getcontext(&fibre);
    fibre.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    makecontext(&fibre, [] { for (;;) { __syncthreads(); entry(); done[threadIdx.x] = true; } }, 0);
    if (!_setjmp(scheduler)) setcontext(&fibre);
  }
  started = true;
  memset(shared, 0xFF, sizeof shared);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(done, 0, sizeof done);
    do {
      waiting = 0;
      for (threadIdx.x = 256; threadIdx.x--;) {
        if (!_setjmp(scheduler)) _longjmp(fibres[threadIdx.x], 1);
        waiting += !done[threadIdx.x];
      }
      if (waiting % 256) return 1;
    } while (waiting);
  }
  for (unsigned n = shared_bytes; n < sizeof shared; ++n) if (shared[n] != (char)0xFF) return 2;
  return 0;
}
