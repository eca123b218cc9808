// A decode pass of Gated DeltaNet in one launch: a block takes one request's GROUP rows through one head of 128.
// It is CUDA C++ because a block's many small steps must hide behind the reading of its matrix.
//
// No block reads what another writes. Heads that share keys each keep their own copy of the pending ones, and the
// convolution's inputs are written at other positions than are read.
//
// The host defines GROUP, CHUNK, TAPS, HEADS, KEY_HEADS, THREADS and SHARED_BYTES, and for the terms X and AB their
// _PARTS, the _BYTES of an element, and the strides _ROW and _PART.
//
// Before it waits, it reads its weights.

#include "ptx.cu"
#include "delta_rule.cu"

using X = Terms<X_PARTS, X_BYTES, X_ROW, X_PART>;
using Ab = Terms<AB_PARTS, AB_BYTES, AB_ROW, AB_PART>;

constexpr int WARPS = THREADS / 32, CHANNELS = (2 * KEY_HEADS + HEADS) * DIM;
constexpr int ROWS = (GROUP + 1) / 2;
enum { QUERY, KEY, VALUE, DECAY };  // A warp prepares all the decays, or ROWS rows of one of the others.

struct Shared {
  Float4 matrix[DIM / 16][2][THREADS];  // Each thread's own fragments.
  Bf16x4 vectors[3][GROUP][DIM / 4 + 4];  // Queries, keys and values.
  alignas(8) unsigned pending_keys[DIM][CHUNK / 2];
  float overlaps[2][8][8];  // Of the queries and the keys with the keys, decayed from one row to the other.
  float decays[8], betas[8];

  // The matrix times a query or a key. Each warp leaves its values where its fragments were, so that three blocks fit.
  __device__ Float4& read(int kind, int row, int quad) { return matrix[row][kind][quad / 4 * 32 + quad]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && GROUP <= 8 && CHUNK == 16 && WARPS == 8 && GROUP + TAPS <= CHUNK);
extern __shared__ Shared shared[];

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    decode(const char* x, const char* ab, const Bf16x4* taps, const float* rate, const float* shift, const Bf16x4* gain,
           float eps, Float4* matrices, int* starts, Bf16x4* keys, Bf16x4* updates, float* decays, Bf16x4* inputs,
           const int* slots, const int* positions, Bf16x4* out, unsigned* codes, float* scales) {
  Shared& s = shared[0];
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  int request = blockIdx.x / HEADS;
  int head = blockIdx.x % HEADS;
  int first_row = request * GROUP;
  int kind = warp % 4, own_row = warp / 4 * ROWS;  // What this warp prepares, and from which row.
  bool convolves = kind < DECAY && own_row < GROUP;
  // This thread's four channels of the convolution.
  unsigned quad = (kind < VALUE ? kind * KEY_HEADS + head / (HEADS / KEY_HEADS) : 2 * KEY_HEADS + head) * 32 + lane;
  griddepcontrol_launch_dependents();
  Bf16x4 weights[TAPS], window[TAPS - 1 + ROWS] = {};
  if (convolves)
#pragma unroll
    for (int i = 0; i < TAPS; ++i) weights[i] = taps[i * (CHANNELS / 4) + quad];
  float slope = rate[head], a = shift[head], b = 0;
  griddepcontrol_wait();

  // Two rounds of loads: the first needs no slot. The matrix goes last, so that the rest do not queue behind it.
  unsigned slot = __ldcg(slots + request);
  int position = lane < GROUP ? __ldcg(positions + first_row + lane) : -1;
  if (convolves) {
#pragma unroll
    for (int i = 0; i < TAPS - 1 + ROWS; ++i)
      if (unsigned row = own_row + i - (TAPS - 1); row < GROUP)
        window[i] = narrowed(X::total4(x, first_row + row, 4 * quad));
  } else if (warp == DECAY && lane < GROUP) {
    a += Ab::total(ab, first_row + lane, head);
    b = Ab::total(ab, first_row + lane, HEADS + head);
  }
  int first = __shfl_sync(FULL_MASK, position, 0);
  int live = __reduce_add_sync(FULL_MASK, position >= 0);
  unsigned state_index = slot * HEADS + head;
  unsigned pending = slot * CHUNK * HEADS + head;
  auto input = [&](unsigned position) { return inputs + ((slot * CHUNK + position % CHUNK) * (CHANNELS / 4) + quad); };
  int start = starts[state_index];
  float decay = decays[pending + lane % CHUNK * HEADS];
#pragma unroll
  for (int i = 0; i < TAPS - 1; ++i)
    if (int row = own_row + i - (TAPS - 1); convolves && row < 0 && first + row >= 0) window[i] = *input(first + row);
  const Bf16x4* key = keys + ((pending + lane % 8 * 2 * HEADS) * (DIM / 4) + threadIdx.x / 8);
  const unsigned* update_pair = updates->at + ((pending + 4 * t * HEADS) * (DIM / 2) + 8 * warp + g);
  Bf16x4 old_keys[] = {key[0], key[HEADS * DIM / 4]};
  unsigned old_updates[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) old_updates[i] = update_pair[i * HEADS * DIM / 2];
  matrices += (state_index * DIM + 16 * warp + 2 * g) * (DIM / 4) + t;
  Float4* fragments = s.matrix[0][0] + threadIdx.x;
  if (first > 0) {
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) cp_async_cg(fragments + i * THREADS, matrices + (i % 2 * (DIM / 4) + i / 2 * 4));
  } else {
#pragma unroll 1
    for (int i = 0; i < DIM / 8; ++i) fragments[i * THREADS] = {};
  }
  cp_async_commit_group();

  if (convolves) {
#pragma unroll
    for (int n = 0; n < ROWS; ++n) {
      Float4 mixed = convolved(window + n, weights), normed = {};
      float factor = inverse_norm(mixed, 1, 1e-6f);
      add(normed, mixed, kind == VALUE ? 1 : factor);
      int row = own_row + n;
      if (row < GROUP) s.vectors[kind][row][lane] = row < live ? narrowed(normed) : Bf16x4{};
      if (row < live && (kind == VALUE || head % (HEADS / KEY_HEADS) == 0)) *input(first + row) = window[TAPS - 1 + n];
    }
  } else if (warp == DECAY) {
    float cumulative = lane < live ? slope * (fmaxf(a, 0) + log1pf(exponential(-fabsf(a)))) : 0;
#pragma unroll
    for (int step = 1; step < GROUP; step *= 2) {
      float lower = __shfl_sync(FULL_MASK, cumulative, (lane - step) & 31);
      if (lane >= step) cumulative += lower;
    }
    if (lane < 8) {
      s.decays[lane] = cumulative;
      s.betas[lane] = lane < live ? sigmoid(b) : 0;
    }
  }

  // The pending rows' part in the matrix, as a GEMM of their decayed updates and their keys.
  int count = first > 0 ? max(first - start, 0) : 0;
  float pending_decay = __shfl_sync(FULL_MASK, decay, (count - 1) & 31), added[2][4];
  pending_decay = count ? pending_decay : 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float decay_to_end = exponential(pending_decay - __shfl_sync(FULL_MASK, decay, 4 * t + i));
#pragma unroll
    for (int row = 0; row < 2; ++row)
      added[row][i] = 4 * t + i < count ? unpack_bf16(old_updates[i], row) * decay_to_end : 0;
    unsigned low = lane % 8 * 2 < count ? old_keys[0].at[i / 2] >> i % 2 * 16 & 0xffff : 0;
    unsigned high = lane % 8 * 2 + 1 < count ? old_keys[1].at[i / 2] >> i % 2 * 16 : 0;
    s.pending_keys[threadIdx.x / 8 * 4 + i][lane % 8] = low | high << 16;
  }
  unsigned a_operand[] = {cvt_bf16x2(added[0][0], added[0][1]), cvt_bf16x2(added[1][0], added[1][1]),
                          cvt_bf16x2(added[0][2], added[0][3]), cvt_bf16x2(added[1][2], added[1][3])};
  int still_pending = count_still_pending(count, GROUP);
  float pending_factor = exponential(pending_decay), read[2][4] = {}, overlaps[4] = {};
  Float4 gate = X::total4(x, first_row + warp % GROUP, CHANNELS + head * DIM + 4 * lane);
  Float4 weight = widened(gain[lane]);
  __syncthreads();
  cp_async_wait_group<0>();

  // A thread holds four neighbouring keys of two neighbouring values, 16 keys at a time.
#pragma unroll
  for (int j = 0; j < DIM / 16; ++j) {
    Float4 rows[] = {s.matrix[j][0][threadIdx.x], s.matrix[j][1][threadIdx.x]};
    unsigned matrix[4];
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      float now[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) now[i] = rows[i / 2].at[2 * pair + i % 2] * pending_factor;
      Bf16x4 old = *(Bf16x4*)&s.pending_keys[16 * j + g / 2 * 4 + 2 * pair + g % 2][2 * t];
      mma_m16n8k16(now, a_operand, old.at[0], old.at[1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) rows[i / 2].at[2 * pair + i % 2] = now[i];
      matrix[2 * pair] = cvt_bf16x2(now[0], now[1]);
      matrix[2 * pair + 1] = cvt_bf16x2(now[2], now[3]);
    }
    if (live && !still_pending) {
      matrices[4 * j] = rows[0];
      matrices[DIM / 4 + 4 * j] = rows[1];
    }
    Bf16x4 q = s.vectors[QUERY][g % GROUP][4 * j + t];
    Bf16x4 k = s.vectors[KEY][g % GROUP][4 * j + t];
    mma_m16n8k16(read[QUERY], matrix, q.at[0], q.at[1]);
    mma_m16n8k16(read[KEY], matrix, k.at[0], k.at[1]);
    if (warp == 0) mma_m16n8k16(overlaps, {q.at[0], k.at[0], q.at[1], k.at[1]}, k.at[0], k.at[1]);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int row = 2 * t + i % 2;
    if (row < GROUP)
#pragma unroll
      for (int of = QUERY; of <= KEY; ++of) s.read(of, row, 4 * warp + g / 2).at[g % 2 * 2 + i / 2] = read[of][i];
    if (warp == 0) s.overlaps[i / 2][g][row] = overlaps[i] * exponential(s.decays[g] - s.decays[row]);
  }
  __syncthreads();

  // Warp r finishes row r, and repeats the few updates before it.
  if (warp >= GROUP) return;
  Float4 row_updates[GROUP] = {}, result = {}, update;
  add(result, s.read(QUERY, warp, lane), exponential(s.decays[warp]));
#pragma unroll
  for (int row = 0; row < GROUP; ++row) {
    if (row > warp) break;
    Float4 error = widened(s.vectors[VALUE][row][lane]);
    add(error, s.read(KEY, row, lane), -exponential(s.decays[row]));
#pragma unroll
    for (int before = 0; before < row; ++before) add(error, row_updates[before], -s.overlaps[KEY][row][before]);
    add(row_updates[row], error, s.betas[row]);
    add(result, update = row_updates[row], s.overlaps[QUERY][warp][row]);
  }
  if (live) {
    unsigned place = pending + (still_pending + warp) * HEADS;
    keys[place * (DIM / 4) + lane] = s.vectors[KEY][warp][lane];
    updates[place * (DIM / 4) + lane] = narrowed(update);
    if (lane == 0) decays[place] = (still_pending ? pending_decay : 0) + s.decays[warp];
    if (threadIdx.x == 0 && !still_pending) starts[state_index] = first;
  }
  float factor = inverse_norm(result, 1.f / (DIM * DIM), eps) * rsqrtf(DIM);  // The queries' scale comes in here.
#pragma unroll
  for (int i = 0; i < 4; ++i)
    result.at[i] = warp < live ? result.at[i] * factor * weight.at[i] * gate.at[i] * sigmoid(gate.at[i]) : 0;
  store_activation(out, codes, scales, result, first_row + warp, head, gridDim.x / HEADS * GROUP);
}
