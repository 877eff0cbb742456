// A block's part of a matmul, whose operands and results pass through generated code.

// One operand, as LINES rows or columns by INNER terms. A block takes SPAN of the lines, OWN for
// each thread, and holds DEPTH of their terms in shared memory at a time. They come in packs of
// WIDTH, which lie along the terms if DEEP and else across the lines, and they are kept that way.
template <class T, long long LINES, int INNER, int SPAN, int OWN, int DEPTH, int WIDTH, bool DEEP>
struct Operand {
  static constexpr long long lines = LINES;
  static constexpr int inner = INNER, span = SPAN, own = OWN, depth = DEPTH, threads = SPAN / OWN;
  static constexpr int PITCH = (DEEP ? DEPTH : SPAN) + 4, size = PITCH * (DEEP ? SPAN : DEPTH);
  static constexpr int ALONG = (DEEP ? DEPTH : SPAN) / WIDTH, PACKS = SPAN * DEPTH / WIDTH;
  Pack<T, WIDTH> held[(PACKS + THREADS - 1) / THREADS];

  template <class F>
  INLINE void fetch(F element, int first_line, int first_term) {
    UNROLL for (int n = 0; n * THREADS < PACKS; ++n) {
      const int pack = n * THREADS + threadIdx.x, near = pack % ALONG * WIDTH, far = pack / ALONG;
      const int line = first_line + (DEEP ? far : near), term = first_term + (DEEP ? near : far);
      const bool exists = (PACKS % THREADS == 0 || pack < PACKS) &&
                          (LINES % SPAN == 0 || line < LINES) && (INNER % DEPTH == 0 || term < INNER);
      held[n] = exists ? element(line, term) : Pack<T, WIDTH>{};
    }
  }

  INLINE void share(T* tile) {
    UNROLL for (int n = 0; n * THREADS < PACKS; ++n) {
      const int pack = n * THREADS + threadIdx.x;
      if (PACKS % THREADS == 0 || pack < PACKS) {
        *(Pack<T, WIDTH>*)(tile + pack / ALONG * PITCH + pack % ALONG * WIDTH) = held[n];
      }
    }
  }

  // A thread's lines are spread so that its neighbours read other banks of shared memory.
  static INLINE int line(int thread, int n) {
    return DEEP ? thread + n * threads : 4 * (thread + n / 4 * threads) + n % 4;
  }

  // Four terms of each of a thread's lines.
  static INLINE void take(const T* tile, int thread, int term, T (&x)[OWN][4]) {
    UNROLL for (int n = 0; n < OWN; ++n) {
      const int start = DEEP ? line(thread, n) * PITCH + term
                             : (term + n % 4) * PITCH + line(thread, n - n % 4);
      const Pack<T, 4> pack = *(const Pack<T, 4>*)(tile + start);
      UNROLL for (int k = 0; k < 4; ++k) (DEEP ? x[n][k] : x[n - n % 4 + k][n % 4]) = pack.at[k];
    }
  }
};

// The threads form teams. Each covers the whole tile, for its share of the terms.
template <class T, class A, class B, int WIDTH, class Left, class Right, class Finish>
INLINE void multiply_tiles(int first_row, int first_column, Left left, Right right, Finish finish) {
  constexpr int TEAM = A::threads * B::threads, TEAMS = THREADS / TEAM;
  const int team = threadIdx.x / TEAM, down = threadIdx.x % TEAM / B::threads;
  const int across = threadIdx.x % B::threads;
  T *a_tile = (T*)scratch, *b_tile = a_tile + A::size;
  T sums[A::own][B::own] = {};
  A a;
  B b;
  a.fetch(left, first_row, 0);
  b.fetch(right, first_column, 0);
  _Pragma("unroll 1") for (int next = A::depth; next < A::inner + A::depth; next += A::depth) {
    a.share(a_tile);
    b.share(b_tile);
    __syncthreads();
    if (A::inner > A::depth && next < A::inner) {  // These loads are under way during the sums.
      a.fetch(left, first_row, next);
      b.fetch(right, first_column, next);
    }
    _Pragma("unroll 2") for (int round = 0; round < A::depth; round += 4 * TEAMS) {
      T x[A::own][4], y[B::own][4];
      A::take(a_tile, down, round + 4 * team, x);
      B::take(b_tile, across, round + 4 * team, y);
      UNROLL for (int k = 0; k < 4; ++k) {
        UNROLL for (int i = 0; i < A::own; ++i) {
          UNROLL for (int j = 0; j < B::own; ++j) sums[i][j] = fma(x[i][k], y[j][k], sums[i][j]);
        }
      }
    }
    __syncthreads();
  }

  constexpr int PITCH = B::span + 4, ALONG = B::span / WIDTH, PACKS = A::span * ALONG;
  T* parts = (T*)scratch;
  UNROLL for (int i = 0; i < A::own; ++i) {
    UNROLL for (int j = 0; j < B::own; ++j) {
      parts[(team * A::span + A::line(down, i)) * PITCH + B::line(across, j)] = sums[i][j];
    }
  }
  __syncthreads();
  _Pragma("unroll 2") for (int pack = threadIdx.x; pack < PACKS; pack += THREADS) {
    const int row = pack / ALONG, column = pack % ALONG * WIDTH;
    Pack<T, WIDTH> result = {};
    UNROLL for (int n = 0; n < TEAMS; ++n) {
      const auto part = *(const Pack<T, WIDTH>*)(parts + (n * A::span + row) * PITCH + column);
      UNROLL for (int k = 0; k < WIDTH; ++k) result.at[k] += part.at[k];
    }
    if (first_row + row < A::lines && first_column + column < B::lines) {
      finish(first_row + row, first_column + column, result);
    }
  }
}
