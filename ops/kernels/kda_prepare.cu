// The parallel part of a KDA prefill, for heads of 128. It takes the place of `_prepare` in kda.py.
//
// A block takes one head of some groups. Its warps compute the forget gate together, so that they share one read of its
// weights. Then each takes a group of its own, with four channels of every row in each lane.
//
// The host defines CHUNK, TAPS, HEADS, THREADS and SHARED_BYTES, and for the terms QKV and GATES their _PARTS, the
// _BYTES of an element, and the strides _ROW and _PART.
//
// Before it waits, it reads nothing.

#include "ptx.cu"
#include "delta_rule.cu"

using Qkv = Terms<QKV_PARTS, QKV_BYTES, QKV_ROW, QKV_PART>;
using Gates = Terms<GATES_PARTS, GATES_BYTES, GATES_ROW, GATES_PART>;

constexpr int WARPS = THREADS / 32, WIDTH = HEADS * DIM, QUADS = DIM / 4;
enum { QUERIES, KEYS, KEYS_TO_END, VALUES, TILES };  // As in kda.py.
enum { QUERY, KEY, VALUE };

// An overlap is the product of a decayed and an undecayed factor, which span exp(-80) to exp(80). The emulator's pairs
// are float16, so it has its own version of these two functions.
#ifdef __CUDACC__
__device__ unsigned factor_pair(float low, float high) { return cvt_bf16x2(low, high); }
__device__ void factor_mma(float (&total)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma_m16n8k16(total, a, b0, b1);
}
#endif
__device__ Bf16x4 factors(Float4 x) { return {factor_pair(x.at[0], x.at[1]), factor_pair(x.at[2], x.at[3])}; }

struct alignas(16) KeyFactors {
  Bf16x4 decayed, undecayed;  // A key times its decay from the group's start, and divided by it.
};

// Each union holds its members in turn.
struct Row {
  union {
    Float4 decays[QUADS];  // Logarithms, for this row alone.
    KeyFactors keys[QUADS];
  };
  union {
    Vector low_rank[DIM / 8];
    Bf16x4 queries[QUADS];
    float overlaps[CHUNK];  // Of its key with the earlier ones.
  };
  float beta;  // It also pads the row against bank conflicts.
};
static_assert(WARPS * CHUNK * sizeof(Row) <= SHARED_BYTES && CHUNK == 16);
extern __shared__ Row shared[];

__device__ Float4 times(Float4 x, Float4 y) {
  return {x.at[0] * y.at[0], x.at[1] * y.at[1], x.at[2] * y.at[2], x.at[3] * y.at[3]};
}
__device__ Float4 exponentials(Float4 x, float sign) {
#pragma unroll
  for (int i = 0; i < 4; ++i) x.at[i] = exponential(sign * x.at[i]);
  return x;
}

// From the block's low-rank rows, the decays of 16 channels. `up` and `shifts` start at the head.
__device__ void project_decays(int first_channel, const Vector* up, const float* shifts, float rate,
                               float lower_bound) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  int channel = first_channel + 2 * g;
  Vector weights[2][DIM / 32];
#pragma unroll
  for (int i = 0; i < 2 * DIM / 32; ++i) weights[i / 4][i % 4] = up[(channel + i / 4) * (DIM / 8) + i % 4 * 4 + t];
  float shift[] = {shifts[channel], shifts[channel + 1]};
#pragma unroll 4
  for (int first_row = 0; first_row < WARPS * CHUNK; first_row += 8) {
    float sums[4] = {};
    project(sums, weights, shared[first_row + g].low_rank);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      shared[first_row + 2 * t + i % 2].decays[channel / 4].at[g % 2 * 2 + i / 2] =
          lower_bound * sigmoid((sums[i] + shift[i / 2]) * rate);
  }
}

// From the group's factors, its two chunk matrices: T, and then QK.
__device__ void solve_chunk(Row* rows, unsigned* chunk_matrices) {
  int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  float sums[2][2][4] = {};  // Of the queries and of the keys, with eight keys each.
#pragma unroll
  for (int j = 0; j < DIM / 16; ++j) {
    Bf16x4 q[] = {rows[g].queries[4 * j + t], rows[g + 8].queries[4 * j + t]};
    KeyFactors k[] = {rows[g].keys[4 * j + t], rows[g + 8].keys[4 * j + t]};
    unsigned queries[] = {q[0].at[0], q[1].at[0], q[0].at[1], q[1].at[1]};
    unsigned keys[] = {k[0].decayed.at[0], k[1].decayed.at[0], k[0].decayed.at[1], k[1].decayed.at[1]};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor_mma(sums[QUERY][half], queries, k[half].undecayed.at[0], k[half].undecayed.at[1]);
      factor_mma(sums[KEY][half], keys, k[half].undecayed.at[0], k[half].undecayed.at[1]);
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int row = g + i % 2 * 8, column = i / 2 * 8 + 2 * t;
    const float *qk = sums[QUERY][i / 2] + i % 2 * 2;
    const float* overlaps = sums[KEY][i / 2] + i % 2 * 2;
    chunk_matrices[((CHUNK + row) * CHUNK + column) / 2] =
        cvt_bf16x2(column <= row ? qk[0] : 0, column < row ? qk[1] : 0);
    rows[row].overlaps[column] = overlaps[0];
    rows[row].overlaps[column + 1] = overlaps[1];
  }
  __syncwarp();

  // Forward substitution, with a column in each lane.
  float inverse[CHUNK];
#pragma unroll
  for (int row = 0; row < CHUNK; ++row) {
    float error = row == lane;
#pragma unroll
    for (int before = 0; before < row; ++before) error -= rows[row].overlaps[before] * inverse[before];
    inverse[row] = error * rows[row].beta;
    if (lane < CHUNK) ((unsigned short*)chunk_matrices)[row * CHUNK + lane] = cvt_bf16x2(inverse[row], 0);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 16 / WARPS)
    prepare(const char* qkv, const char* gates, const Bf16x4* taps, const Vector* up, const float* rates,
            const float* shifts, float lower_bound, const int* starts, const Bf16x4* inputs, const int* slots,
            const int* positions, Bf16x4* tiles, unsigned* chunk_matrices, Float4* chunk_decays, int* counts,
            Bf16x4* last_keys, Float4* last_decays, int groups) {
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int head = blockIdx.x % HEADS;
  int wanted = blockIdx.x / HEADS * WARPS + warp;
  int number = min(wanted, groups - 1);
  long first_row = number * CHUNK, unit = number * HEADS + head;
  Row* rows = shared + warp * CHUNK;
  qkv += first_row * QKV_ROW * QKV_BYTES;
  gates += first_row * GATES_ROW * GATES_BYTES;
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();

  int position = positions[first_row + lane % CHUNK], slot = slots[number];
  bool follows = number > 0 && slots[number - 1] == slot;
  bool continued = number + 1 < groups && slots[number + 1] == slot;
  float beta_logit = Gates::total(gates, lane % CHUNK, 2 * DIM + head);
  Bf16x4 low_rank[CHUNK];
#pragma unroll
  for (int row = 0; row < CHUNK; ++row) low_rank[row] = Gates::rounded4(gates, row, 4 * lane);
#pragma unroll
  for (int row = 0; row < CHUNK; ++row) ((Bf16x4*)rows[row].low_rank)[lane] = low_rank[row];
  if (lane < CHUNK) rows[lane].beta = position >= 0 ? sigmoid(beta_logit) : 0;
  int first = __shfl_sync(FULL_MASK, position, 0);
  int live = __reduce_add_sync(FULL_MASK, lane < CHUNK && position >= 0);
  __syncthreads();
#pragma unroll 1
  for (int channel = 16 * warp; channel < DIM; channel += 16 * WARPS)
    project_decays(channel, up + head * DIM * (DIM / 8), shifts + head * DIM, rates[head], lower_bound);
  __syncthreads();
  if (wanted >= groups || !live) return;
  if (head == 0 && lane == 0)
    counts[number] = first > 0 && !follows ? min(max(first - starts[slot * HEADS], 0), CHUNK) : 0;

  // Padding rows get no decay, and zeros for their queries, keys and values.
  for (int row = live; row < CHUNK; ++row) rows[row].decays[lane] = {};
  tiles += unit * (TILES * CHUNK * QUADS) + lane;
#pragma unroll 1
  for (int turn = 0; turn < 3; ++turn) {
    int kind = (VALUE + turn) % 3;  // The keys go last: they overwrite the decays.
    int quad = (kind * HEADS + head) * QUADS + lane;
    Bf16x4 weights[TAPS], window[TAPS - 1 + CHUNK] = {};
#pragma unroll
    for (int i = 0; i < TAPS; ++i) weights[i] = taps[i * (3 * WIDTH / 4) + quad];
#pragma unroll
    for (int row = 1 - TAPS; row < CHUNK; ++row) {
      if (row >= 0 || follows) window[row + TAPS - 1] = Qkv::rounded4(qkv, row, 4 * quad);
      else if (first + row >= 0)
        window[row + TAPS - 1] = inputs[(long(slot) * CHUNK + (first + row) % CHUNK) * (3 * WIDTH / 4) + quad];
    }
    Float4 x[CHUNK];
#pragma unroll
    for (int row = 0; row < CHUNK; ++row) x[row] = convolved(window + row, weights);
    if (live < CHUNK)
#pragma unroll
      for (int row = 0; row < CHUNK; ++row)
        if (row >= live) x[row] = {};
    if (kind == VALUE) {
#pragma unroll
      for (int row = 0; row < CHUNK; ++row) tiles[(VALUES * CHUNK + row) * QUADS] = narrowed(x[row]);
      continue;
    }
#pragma unroll
    for (int row = 0; row < CHUNK; ++row) {
      float factor = inverse_norm(x[row], 1, 1e-6f);
      x[row] = times(x[row], {factor, factor, factor, factor});
    }

    Float4 cumulative = {};
    if (kind == QUERY) {
#pragma unroll
      for (int row = 0; row < CHUNK; ++row) {
        add(cumulative, rows[row].decays[lane], 1);
        Float4 query = times(x[row], exponentials(cumulative, 1));
        tiles[(QUERIES * CHUNK + row) * QUADS] = narrowed(query);
        rows[row].queries[lane] = factors(query);
      }
      continue;
    }
    if (!continued) {
      Float4 decay = {};
#pragma unroll
      for (int row = 0; row < CHUNK; ++row) {
        long at = ((first_row + row) * HEADS + head) * QUADS + lane;
        add(decay, rows[row].decays[lane], 1);
        last_keys[at] = narrowed(x[row]);
        last_decays[at] = decay;
      }
    }
#pragma unroll
    for (int row = 0; row < CHUNK; ++row) {
      add(cumulative, rows[row].decays[lane], 1);
      Float4 key = times(x[row], exponentials(cumulative, 1));
      x[row] = times(x[row], exponentials(cumulative, -1));
      tiles[(KEYS * CHUNK + row) * QUADS] = narrowed(key);
      rows[row].keys[lane] = {factors(key), factors(x[row])};
    }
    Float4 chunk_decay = chunk_decays[unit * QUADS + lane] = exponentials(cumulative, 1);
#pragma unroll
    for (int row = 0; row < CHUNK; ++row)
      tiles[(KEYS_TO_END * CHUNK + row) * QUADS] = narrowed(times(x[row], chunk_decay));
  }
  __syncwarp();
  solve_chunk(rows, chunk_matrices + unit * (CHUNK * CHUNK));
}
