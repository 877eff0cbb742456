// Copies one call's table from the ring in host memory, whose first word counts those taken.

struct Given {
  slot* table;
  slot* calls;
  volatile slot* ring;
  slot size, length;
};

extern "C" __global__ void take_table(const __grid_constant__ Given given) {
  await_inputs();
  const slot call = *given.calls;
  const volatile slot* row = given.ring + 1 + call % given.length * given.size;
  for (int n = threadIdx.x; n < given.size; n += THREADS) given.table[n] = row[n];
  __syncthreads();
  if (threadIdx.x == 0) *given.ring = *given.calls = call + 1;
}
