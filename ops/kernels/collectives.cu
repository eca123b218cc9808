// Sums and swaps over a group's mapped buffers, which lamport.cu describes. The host also defines WIDTH and STREAMS.
//
// Before it waits, it reads the buffer table and the norm's weights. It releases only after its wait, so that the next
// GEMM fetches its weights while the ranks exchange, when memory has nothing else to do.

#include "lamport.cu"

constexpr int VECTORS = WIDTH / 8, SLICE = (VECTORS + RANKS - 1) / RANKS;

__device__ float sum_lanes(float x) {
  for (int step = 16; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

// Replace the first `count` of x with their sums over the cluster. Successive calls must alternate `side`, and a
// `sync_cluster` must follow the last, while its sums are still read.
template <int ROWS_AT_ONCE>
__device__ void sum_cluster(float (&x)[ROWS_AT_ONCE], int count, int side) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < ROWS_AT_ONCE && n < count; ++n) {
    float in_warp = sum_lanes(x[n]);
    if (lane == 0) shared->sums[side][n][threadIdx.x / 32] = __float_as_uint(in_warp);
  }
  sync_cluster();
#pragma unroll
  for (int n = 0; n < ROWS_AT_ONCE && n < count; ++n)
    x[n] = lane < CLUSTER * WARPS ? __uint_as_float(read_peer(shared->sums[side][n] + lane % WARPS, lane / WARPS)) : 0;
#pragma unroll
  for (int n = 0; n < ROWS_AT_ONCE && n < count; ++n) x[n] = sum_lanes(x[n]);
}

// One thread's part in a sum over the ranks: one vector of each row of its cluster. It adds a row's terms, and then all
// ranks' sums in rank order. A cluster sends all its rows before it waits for any. In one shot, every rank hears every
// sum. In two, each adds up a slice of the row and tells the others, which takes a second hop but 2 / RANKS of the
// bytes. Both give the same bits.
template <int SHOTS>
struct AllReduce {
  static constexpr int STRIDE = SHOTS == 1 ? VECTORS : SLICE;  // Between two ranks' shares of a row.
  static constexpr bool ADDS_RESIDUAL = SHOTS == 2 && !SIMULATED;  // Otherwise that is left to the caller.

  const BufferTable* const table;
  const int rows;
  const int column = blockIdx.x % CLUSTER * THREADS + threadIdx.x;
  const int first_row = blockIdx.x / CLUSTER, row_step = gridDim.x / CLUSTER;
  const bool live = column < VECTORS;
  const long long half_bytes = table->half_bytes, sums_at = table->sums_at;
  int* const turns = table->turns;
  const LamportBuffers buffers{table};
  const int owner = live ? column / SLICE : 0;
  char* const owners_buffer = shared->peers[buffers.place_of(owner)];
  int turn;
  long long half;

  // Every thread of the block makes one, before it waits.
  __device__ __forceinline__ AllReduce(const BufferTable* table, int rows) : table(table), rows(rows) {}

  __device__ long long shares(int row, int offset) const { return half + 16ll * (row * RANKS * STRIDE + offset); }
  __device__ long long result(int row, int offset) const {
    return half + 16ll * (rows * RANKS * SLICE + row * VECTORS + offset);
  }
  __device__ long long hop_bytes() const { return 16ll * rows * (RANKS - 1) * STRIDE; }

  // Everything that this rank sends. `residual` may be null. `meanwhile` runs while the first hop travels.
  template <class Work>
  __device__ __forceinline__ void send(const Vector* terms, int parts, const Vector* residual, Work meanwhile) {
    turn = turns[blockIdx.x];
    half = turn * half_bytes + sums_at;
    Nanoseconds began = 0;
    for (int row = first_row; row < rows && live; row += row_step) {
      Vector mine = sum_terms(terms + 1ll * row * parts * VECTORS + column, parts, VECTORS);
      if (SHOTS == 1) buffers.send_to_all(shares(row, column), STRIDE, mine);
      else buffers.send(owners_buffer, owner, shares(row, column % SLICE), STRIDE, mine);
      if (row == first_row) began = start_hop();
    }
    if (SHOTS == 2) sync_cluster();
    meanwhile();
    simulate_hop(table, began, hop_bytes());
    if (SHOTS == 2) send_slices(residual, began);
  }

  // The cluster's threads share out this rank's slice of all its rows.
  __device__ __forceinline__ void send_slices(const Vector* residual, Nanoseconds began) const {
    for (int i = column; first_row + i / SLICE * row_step < rows; i += CLUSTER * THREADS) {
      int row = first_row + i / SLICE * row_step, offset = i % SLICE;
      if (buffers.rank * SLICE + offset >= VECTORS) continue;
      Vector earlier = residual && ADDS_RESIDUAL ? residual[row * VECTORS + buffers.rank * SLICE + offset] : Vector{};
      Received<RANKS> received = receive<RANKS>(buffers.at(shares(row, offset)), SLICE);
      if (SIMULATED) {
#pragma unroll
        for (int peer = 0; peer < RANKS; ++peer) buffers.send(0, peer, result(row, offset), SLICE, received.from[peer]);
      } else {
        buffers.send_to_all(result(row, offset), SLICE, received.sum().add(earlier).rounded());
      }
      if (i == column) began = start_hop();
      empty(buffers.at(shares(row, offset)), RANKS, SLICE);
    }
    if (first_row + column / SLICE * row_step >= rows) began = start_hop();
    sync_cluster();
    simulate_hop(table, began, hop_bytes());
  }

  // A first try at a row's sum, which does not wait, so that several rows can share the latency.
  __device__ Vector peek(int row) const {
    return SHOTS == 2 ? ld_relaxed_sys(buffers.at(result(row, column))) : Vector{};
  }

  __device__ __forceinline__ Floats sum(int row, Vector peeked) const {
    if (SHOTS == 1) return receive<RANKS>(buffers.at(shares(row, column)), STRIDE).sum();
    return Floats().add(missing(peeked) ? receive<1>(buffers.at(result(row, column)), 0).from[0] : peeked);
  }

  __device__ void empty_row(int row) const {
    if (SHOTS == 1) empty(buffers.at(shares(row, column)), RANKS, STRIDE);
    else empty(buffers.at(result(row, column)), 1, 0);
  }
};

// Sum over the ranks, add the residual, norm and quantise. `residual` and `codes` may be null.
template <int SHOTS>
__device__ __forceinline__ void add_norm(const BufferTable* table, const Vector* terms, const Vector* residual,
                                         const Vector* weight, Vector* stream, Vector* values,
                                         unsigned long long* codes, float* scales, int rows, int parts, float eps) {
  constexpr int ROWS_AT_ONCE = SHOTS == 1 ? 1 : MAX_ROWS_AT_ONCE;
  AllReduce<SHOTS> reduce(table, rows);
  const int column = reduce.column, first_row = reduce.first_row, row_step = reduce.row_step;
  const bool live = reduce.live;
  const Vector gain = live ? weight[column] : Vector{};
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  const bool adds_residual = residual && live && !AllReduce<SHOTS>::ADDS_RESIDUAL;
  const Vector first_residual = adds_residual ? residual[first_row * VECTORS + column] : Vector{};
  reduce.send(terms, parts, residual, [] {});

  // Several rows share the latency of their loads, and one barrier.
  for (int top = first_row, side = 0; top < rows; top += ROWS_AT_ONCE * row_step, side ^= 1) {
    const int count = (rows - top + row_step - 1) / row_step;
    Vector after[ROWS_AT_ONCE] = {}, before[ROWS_AT_ONCE] = {};
    float squares[ROWS_AT_ONCE] = {};
#pragma unroll
    for (int n = 0, row = top; n < ROWS_AT_ONCE && n < count && live; ++n, row += row_step) {
      after[n] = reduce.peek(row);
      if (adds_residual) before[n] = row == first_row ? first_residual : residual[row * VECTORS + column];
    }
#pragma unroll
    for (int n = 0, row = top; n < ROWS_AT_ONCE && n < count && live; ++n, row += row_step) {
      after[n] = reduce.sum(row, after[n]).add(before[n]).rounded();
      Floats rounded = Floats().add(after[n]);
      for (float x : rounded.x) squares[n] += x * x;
    }
    sum_cluster(squares, count, side);

#pragma unroll
    for (int n = 0, row = top; n < ROWS_AT_ONCE && n < count; ++n, row += row_step) {
      const int at = row * VECTORS + column;
      Floats value = Floats().add(after[n]), gains = Floats().add(gain);
      value.scale(rsqrtf(squares[n] / WIDTH + eps));
#pragma unroll
      for (int i = 0; i < 8; ++i) value.x[i] *= gains.x[i];
      Vector normed = value.rounded();
      if (live) stream[at] = after[n], values[at] = normed;
      if (codes) quantize(Floats().add(normed), live, codes + at, scales + column / 16 * rows + row);
      if (live) reduce.empty_row(row);
    }
  }
  pass_turn(reduce.turns, reduce.turn);
  sync_cluster();
}

struct alignas(16) StreamWeights {
  float of[STREAMS];
};

// One thread's part of a row of a residual with several streams, and the row's `Mix`. See ops/streams.py.
struct StreamsRow {
  Vector streams[STREAMS];
  StreamWeights post, carry[STREAMS];

  __device__ __forceinline__ void load(const Vector* all, const StreamWeights* posts, const StreamWeights* carries,
                                       int row, int column) {
    post = posts[row];
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
      streams[i] = all[(row * STREAMS + i) * VECTORS + column];
      carry[i] = carries[row * STREAMS + i];
    }
  }

  __device__ __forceinline__ Vector updated(int stream, Vector update) const {
    Floats value = Floats().add(update, post.of[stream]);
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) value.add(streams[i], carry[i].of[stream]);
    return value.rounded();
  }
};

// Sum over the ranks, and mix the sum into the streams. Each row is loaded while the one before it is awaited.
template <int SHOTS>
__device__ __forceinline__ void update_streams(const BufferTable* table, const Vector* terms, const Vector* streams,
                                               const StreamWeights* posts, const StreamWeights* carries, Vector* out,
                                               int rows, int parts) {
  AllReduce<SHOTS> reduce(table, rows);
  const int column = reduce.column;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  StreamsRow next = {};
  if (reduce.live) next.load(streams, posts, carries, reduce.first_row, column);
  reduce.send(terms, parts, nullptr, [&] {  // The experts' weights have pushed the later rows out of L2.
    for (int row = reduce.first_row + reduce.row_step; row < rows && reduce.live; row += reduce.row_step) {
      prefetch_l2(posts + row);
      prefetch_l2(carries + row * STREAMS);
#pragma unroll
      for (int i = 0; i < STREAMS; ++i) prefetch_l2(streams + (row * STREAMS + i) * VECTORS + column);
    }
  });
  for (int row = reduce.first_row; row < rows && reduce.live; row += reduce.row_step) {
    const StreamsRow current = next;
    if (row + reduce.row_step < rows) next.load(streams, posts, carries, row + reduce.row_step, column);
    const Vector update = reduce.sum(row, reduce.peek(row)).rounded();
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) out[(row * STREAMS + i) * VECTORS + column] = current.updated(i, update);
    reduce.empty_row(row);
  }
  __syncthreads();
  pass_turn(reduce.turns, reduce.turn);
}

#define SUM_KERNELS(name, SHOTS)                                                                                      \
  extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, THREADS <= 256 ? 4 : 1)       \
      name(const BufferTable* table, const Vector* terms, const Vector* residual, const Vector* weight,               \
           Vector* stream, Vector* values, unsigned long long* codes, float* scales, int rows, int parts,             \
           int eps_bits) {                                                                                            \
    add_norm<SHOTS>(table, terms, residual, weight, stream, values, codes, scales, rows, parts,                       \
                    __uint_as_float(eps_bits));                                                                       \
  }                                                                                                                   \
  extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, THREADS <= 256 ? 3 : 1)       \
      name##_streams(const BufferTable* table, const Vector* terms, const Vector* streams,                            \
                     const StreamWeights* posts, const StreamWeights* carries, Vector* out, int rows, int parts) {    \
    update_streams<SHOTS>(table, terms, streams, posts, carries, out, rows, parts);                                   \
  }
SUM_KERNELS(one_shot, 1)
SUM_KERNELS(two_shot, 2)

// One tensor of a swap: `bytes` for each peer, `peer_stride` bytes apart.
struct SwapTensor {
  const char* in;
  char* out;
  int bytes, peer_stride;
  PeerContent content;
};

template <class Unit>
__device__ void copy_units(Unit* to, const Unit* from, int units, PeerContent content) {
  constexpr int AT_ONCE = 4;
  const int step = gridDim.x / RANKS * THREADS;
  for (int first = blockIdx.x / RANKS * THREADS + threadIdx.x; first < units; first += AT_ONCE * step) {
    Unit loaded[AT_ONCE];
#pragma unroll
    for (int n = 0, i = first; n < AT_ONCE; ++n, i += step)
      if (i < units) loaded[n] = from[i];
#pragma unroll
    for (int n = 0, i = first; n < AT_ONCE; ++n, i += step) {
      if (i >= units) break;
      if (SIMULATED) loaded[n] = content.as_sent_by(blockIdx.x % RANKS, loaded[n], i);
      to[i] = loaded[n];
    }
  }
}

// Copy this block's share of the bytes.
__device__ void copy(char* to, const char* from, int bytes, PeerContent content = {}) {
  if (bytes % 16) copy_units((unsigned*)to, (const unsigned*)from, bytes / 4, content);
  else copy_units((Vector*)to, (const Vector*)from, bytes / 16, content);
}

// For a and b, each [RANKS, bytes]: out[r] becomes rank r's in[this rank]. A block trades one share of the bytes with
// one peer. Any bits may travel, so a flag follows them.
extern "C" __global__ void __launch_bounds__(THREADS)
    swap(const BufferTable* table, const char* a_in, char* a_out, int a_bytes, int a_peer_stride, unsigned a_signs,
         unsigned a_experts, const char* b_in, char* b_out, int b_bytes, int b_peer_stride, unsigned b_signs,
         unsigned b_experts) {
  const SwapTensor a = {a_in, a_out, a_bytes, a_peer_stride, {a_signs, a_experts}};
  const SwapTensor b = {b_in, b_out, b_bytes, b_peer_stride, {b_signs, b_experts}};
  const int rank = table->rank, peer = blockIdx.x % RANKS, sender = SIMULATED ? peer : rank;
  const int b_at = (a.bytes + 15) / 16 * 16;
  char *own = table->buffers[rank], *theirs = table->buffers[peer];
  const long long half_bytes = table->half_bytes;
  const long long sent = table->slots_at + sender * table->slot_bytes;
  const long long heard = table->slots_at + peer * table->slot_bytes;
  int* const turns = table->turns;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  const int turn = turns[blockIdx.x];
  own += turn * half_bytes;
  theirs += turn * half_bytes;
  const Nanoseconds began = start_hop();
  copy(theirs + sent, a.in + 1ll * peer * a.peer_stride, a.bytes, a.content);
  copy(theirs + sent + b_at, b.in + 1ll * peer * b.peer_stride, b.bytes, b.content);
  __syncthreads();
  if (threadIdx.x == 0) st_release_sys((unsigned*)theirs + blockIdx.x - peer + sender, 0);
  simulate_hop(table, began, 1ll * (RANKS - 1) * (a.bytes + b.bytes));
  if (threadIdx.x == 0) {
    while (ld_acquire_sys((unsigned*)own + blockIdx.x) == EMPTY) idle();
    ((unsigned*)own)[blockIdx.x] = EMPTY;
  }
  __syncthreads();
  copy(a.out + 1ll * peer * a.bytes, own + heard, a.bytes);
  copy(b.out + 1ll * peer * b.bytes, own + heard + b_at, b.bytes);
  pass_turn(turns, turn);
}
