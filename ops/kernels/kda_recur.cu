// The serial part of a KDA prefill, for heads of 128. It takes the place of `_recur` in kda.py.
//
// A consumer warp keeps 16 values of a head's matrix in registers through all of a request's groups, and needs nothing
// from another consumer. Two producer warps copy what `_prepare` left into a ring of stages in shared memory.
//
// The grid is `sets` sets of blocks. Each set looks at every `sets`-th group, 32 at most, and takes the requests that
// start there.
//
// The host defines CHUNK, HEADS, STAGES, THREADS and SHARED_BYTES.
//
// Before it waits, it reads nothing.

#include "ptx.cu"
#include "delta_rule.cu"

constexpr int PRODUCER_THREADS = 64;
constexpr int CONSUMER_WARPS = (THREADS - PRODUCER_THREADS) / 32;
constexpr int SPLITS = DIM / 16 / CONSUMER_WARPS;  // The blocks of one head.
constexpr int WIDTH = HEADS * DIM, VECTORS = DIM / 8;
enum { QUERIES, KEYS, KEYS_TO_END, VALUES, TILES };  // As in kda.py.
enum { T, QK };  // The chunk matrices.

// One group. Each row has one vector of padding, against bank conflicts.
struct Stage {
  Vector tiles[VALUES][CHUNK][VECTORS + 1];
  Vector values[CHUNK][2 * CONSUMER_WARPS + 1];
  Vector chunk_matrices[2][CHUNK][3];
  alignas(16) float chunk_decays[DIM];
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES && CHUNK == 16);
extern __shared__ Stage shared[];

using Matrix = float[DIM / 8][4];  // [16 values, DIM keys], as accumulators of 8 keys each.

// Starts to copy `HEIGHT` rows of `LENGTH` vectors, with the strides in vectors.
template <int HEIGHT, int LENGTH>
__device__ void copy_rows(void* to, int to_stride, const Vector* from, int from_stride) {
  constexpr int AT_ONCE = PRODUCER_THREADS / LENGTH;
  unsigned row = (threadIdx.x - 32 * CONSUMER_WARPS) / LENGTH;
  unsigned column = threadIdx.x % LENGTH;
  to = (Vector*)to + (row * to_stride + column);
  from += row * from_stride + column;
  if (HEIGHT < AT_ONCE && row >= HEIGHT) return;
#pragma unroll
  for (int i = 0; i < HEIGHT; i += AT_ONCE) cp_async_cg((Vector*)to + i * to_stride, from + i * from_stride);
}

// Writes [16 values, 16 rows], held as a left operand, to rows that are WIDTH apart.
__device__ void store_rows(unsigned short* first, const unsigned (&x)[4]) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  first += 2 * t * WIDTH + g;
#pragma unroll
  for (int i = 0; i < 8; ++i) first[(i / 4 * 8 + i % 2) * WIDTH + i / 2 % 2 * 8] = x[i / 2] >> i % 2 * 16;
}

// Two neighbouring accumulators as a left operand.
__device__ void narrow(unsigned (&x)[4], const float (*sums)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] = cvt_bf16x2(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
}

// Adds `left` times the transpose of the [16, 16] block that starts at `block`, whose rows are `stride` vectors apart.
__device__ void add_gemm(float (&sums)[2][4], const unsigned (&left)[4], const Vector* block, int stride) {
  unsigned lane = threadIdx.x % 32, right[4];
  ldmatrix_x4(right, shared_address(block + (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2));
  mma_m16n8k16(sums[0], left, right[0], right[1]);
  mma_m16n8k16(sums[1], left, right[2], right[3]);
}

// Applies the first `count` pending rows. The pointers are to the first one's head, and `updates` to this warp's
// values.
__device__ void apply_pending(Matrix& matrix, const unsigned short* keys, const unsigned short* updates,
                              const float* decays, int count) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto row = [&](int i) { return 2 * t + i % 2 + i / 2 * 8; };
  float values[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float update = unpack_bf16(updates[row(i % 4) * WIDTH + g + i / 4 * 8], 0);
    values[i % 4 / 2][i / 4 * 2 + i % 2] = row(i % 4) < count ? update : 0;
  }
  unsigned left[4];
  narrow(left, values);
#pragma unroll
  for (int j = 0; j < DIM / 8; ++j) {
    float last_decay = decays[(count - 1) * WIDTH + 8 * j + g], keys_to_end[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int at = min(row(i), count - 1) * WIDTH + 8 * j + g;  // The rows past `count` have no update.
      keys_to_end[i] = unpack_bf16(keys[at], 0) * exponential(last_decay - decays[at]);
      matrix[j][i] *= exponential(decays[(count - 1) * WIDTH + 8 * j + 2 * t + i % 2]);
    }
    mma_m16n8k16(matrix[j], left, cvt_bf16x2(keys_to_end[0], keys_to_end[1]),
                 cvt_bf16x2(keys_to_end[2], keys_to_end[3]));
  }
}

// Takes the matrix through one group, and gives the group's updates and outputs as [16 values, 16 rows].
__device__ void advance(Matrix& matrix, const Stage& stage, unsigned (&updates)[4], unsigned (&outputs)[4]) {
  unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  unsigned rounded[DIM / 16][4];
  unsigned values[4];
  unsigned errors[4];
  float predicted[2][2][4] = {};  // The matrix times the keys, as two sums, which halves the chain of MMAs.
  float solved[2][4] = {}, result[2][4] = {};
#pragma unroll
  for (int j = 0; j < DIM / 16; ++j) {
    narrow(rounded[j], matrix + 2 * j);
    add_gemm(predicted[j % 2], rounded[j], stage.tiles[KEYS][0] + 2 * j, VECTORS + 1);
  }
#pragma unroll
  for (int j = 0; j < DIM / 16; ++j) add_gemm(result, rounded[j], stage.tiles[QUERIES][0] + 2 * j, VECTORS + 1);
  ldmatrix_x4_trans(values, shared_address(&stage.values[lane % 8 + lane / 16 * 8][2 * warp + lane / 8 % 2]));
#pragma unroll
  for (int i = 0; i < 8; ++i)
    predicted[0][i / 4][i % 4] =
        unpack_bf16(values[i / 2], i % 2) - predicted[0][i / 4][i % 4] - predicted[1][i / 4][i % 4];
  narrow(errors, predicted[0]);
  add_gemm(solved, errors, stage.chunk_matrices[T][0], 3);
  narrow(updates, solved);
  add_gemm(result, updates, stage.chunk_matrices[QK][0], 3);
  narrow(outputs, result);
#pragma unroll
  for (int j = 0; j < DIM / 16; ++j) {
    unsigned keys[4];
    ldmatrix_x4_trans(keys, shared_address(&stage.tiles[KEYS_TO_END][lane % 16][2 * j + lane / 16]));
#pragma unroll
    for (int i = 0; i < 8; ++i)
      matrix[2 * j + i / 4][i % 4] *= stage.chunk_decays[16 * j + i / 4 * 8 + lane % 4 * 2 + i % 2];
    mma_m16n8k16(matrix[2 * j], updates, keys[0], keys[1]);
    mma_m16n8k16(matrix[2 * j + 1], updates, keys[2], keys[3]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    recur(const Vector* tiles, const Vector* chunk_matrices, const Vector* chunk_decays, const int* counts,
          float* matrices, const unsigned short* pending_keys, unsigned short* pending_updates,
          const float* pending_decays, const int* slots, const int* positions, unsigned short* out, int groups) {
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  int split = blockIdx.x % SPLITS, head = blockIdx.x / SPLITS % HEADS;
  int set = blockIdx.x / (SPLITS * HEADS);
  int sets = gridDim.x / (SPLITS * HEADS);
  int value = (split * CONSUMER_WARPS + warp) * 16;  // A consumer's first.
  bool is_consumer = warp < CONSUMER_WARPS;
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();

  int own_group = set + lane * sets;
  bool starts = own_group < groups && positions[own_group * CHUNK] >= 0 &&
                (own_group == 0 || slots[own_group - 1] != slots[own_group]);
  for (unsigned requests = __reduce_add_sync(FULL_MASK, unsigned(starts) << lane); requests; requests &= requests - 1) {
    int first = set + (__ffs(requests) - 1) * sets;
    int slot = slots[first];
    int length = 0;
#pragma unroll 8
    for (int number = first + lane; number < groups; number += 32) length += slots[number] == slot;
    length = __reduce_add_sync(FULL_MASK, length);

    auto load = [&](unsigned n) {
      if (n < length) {
        Stage& stage = shared[n % STAGES];
        long unit = (first + n) * HEADS + head;
        const Vector* tile = tiles + unit * (TILES * CHUNK * VECTORS);
        copy_rows<VALUES * CHUNK, VECTORS>(stage.tiles, VECTORS + 1, tile, VECTORS);
        copy_rows<CHUNK, 2 * CONSUMER_WARPS>(stage.values, 2 * CONSUMER_WARPS + 1,
                                             tile + VALUES * CHUNK * VECTORS + split * 2 * CONSUMER_WARPS, VECTORS);
        copy_rows<2 * CHUNK, 2>(stage.chunk_matrices, 3, chunk_matrices + unit * (4 * CHUNK), 2);
        copy_rows<1, DIM / 4>(stage.chunk_decays, 0, chunk_decays + unit * (DIM / 4), 0);
      }
      cp_async_commit_group();
    };
    long pending = (long(slot) * CHUNK * HEADS + head) * DIM;
    float* stored = matrices + ((long(slot) * HEADS + head) * DIM + value + g) * DIM + 2 * t;
    Matrix matrix = {};
    unsigned updates[4], outputs[4];
    if (!is_consumer) {
#pragma unroll 1
      for (int n = 0; n < STAGES - 1; ++n) load(n);
    } else if (positions[first * CHUNK] > 0) {
#pragma unroll
      for (int i = 0; i < DIM / 2; ++i) matrix[i / 4][i % 4] = stored[i / 2 % 2 * 8 * DIM + i / 4 * 8 + i % 2];
      if (int count = counts[first])
        apply_pending(matrix, pending_keys + pending, pending_updates + pending + value, pending_decays + pending,
                      count);
    }

    // Past the barrier, group n has landed, and the stage of the group before it is free.
#pragma unroll 1
    for (unsigned n = 0; n < length; ++n) {
      cp_async_wait_group<STAGES - 2>();
      __syncthreads();
      if (!is_consumer) {
        load(n + STAGES - 1);
        continue;
      }
      if (n == length - 1)  // The last group stays pending.
#pragma unroll
        for (int i = 0; i < DIM / 2; ++i) stored[i / 2 % 2 * 8 * DIM + i / 4 * 8 + i % 2] = matrix[i / 4][i % 4];
      advance(matrix, shared[n % STAGES], updates, outputs);
      store_rows(out + (long(first + n) * CHUNK * HEADS + head) * DIM + value, outputs);
    }
    if (is_consumer) store_rows(pending_updates + pending + value, updates);
    __syncthreads();
  }
}
