// Does what a memset node of a graph does, a byte in each thread.

struct Given {
  unsigned char* start;
  slot bytes, value, value_bytes;
};

extern "C" __global__ void fill_memory(const __grid_constant__ Given given) {
  const unsigned n = blockIdx.x * THREADS + threadIdx.x;
  if (n < given.bytes) given.start[n] = given.value >> 8 * (n & given.value_bytes - 1);
}
