// A decode pass of KDA in one launch: a block takes one request's GROUP rows through one head of 128, from the
// convolution and the gates' up projections to the gated norm. Its plan is that of deltanet.cu.
//
// No block reads what another writes, and the convolution's inputs are written at other positions than are read.
//
// The host defines GROUP, KEPT, TAPS, HEADS, THREADS and SHARED_BYTES, and for the terms QKV and GATES their _PARTS,
// the _BYTES of an element, and the strides _ROW and _PART.
//
// Before it waits, it reads its weights, and its slot and first position. Those two may still be rubbish, so they
// only choose what is prefetched into L2, and are read again.

#include "ptx.cu"
#include "delta_rule.cu"

using Qkv = Terms<QKV_PARTS, QKV_BYTES, QKV_ROW, QKV_PART>;
using Gates = Terms<GATES_PARTS, GATES_BYTES, GATES_ROW, GATES_PART>;

constexpr int WARPS = THREADS / 32, WIDTH = HEADS * DIM, QUADS = DIM / 4;
constexpr int ROWS = (GROUP + 1) / 2;  // That one warp convolves.
enum { QUERY, KEY, VALUE, LOW_RANK };  // A warp loads one of these.
enum { FORGET, OUTPUT };               // The two gates.

// Rows are padded against bank conflicts.
struct Shared {
  Float4 matrix[DIM / 16][2][THREADS];  // Each thread's own pieces.
  Float4 vectors[3][GROUP][QUADS + 1];  // Queries, keys and values.
  Float4 decays[GROUP][QUADS + 1];      // The logarithm of the decay from before the first row through each.
  Float4 output_gates[GROUP][QUADS + 1];
  Float4 pending_decay[QUADS], remaining[QUADS];  // Through the pending rows: the logarithm, and the factor.
  Vector low_rank[2][GROUP][DIM / 8 + 4];
  Bf16x4 decayed[2][GROUP][QUADS + 4];  // Queries and keys times their decay.
  alignas(8) unsigned pending_keys[DIM][KEPT / 2];
  float overlaps[2][8][8];  // Of the queries and the keys with the keys, decayed from one row to the other.
  float steps[8];

  // The matrix times a decayed query or key. Each warp leaves its values where its pieces were.
  __device__ Float4& read(int kind, int row, int quad) { return matrix[row][kind][quad / 4 * 32 + quad]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && GROUP <= 8 && KEPT == 16 && WARPS == 8 && GROUP + TAPS <= KEPT);
extern __shared__ Shared shared[];

__device__ Float4 decayed(Float4 x, Float4 to, Float4 from) {
#pragma unroll
  for (int i = 0; i < 4; ++i) x.at[i] *= exponential(to.at[i] - from.at[i]);
  return x;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    decode(const char* qkv, const char* gates, const Bf16x4* taps, const Vector* up, const float* rates, const float* shifts,
           float lower_bound, const Bf16x4* gain, float eps, Float4* matrices, int* starts, Bf16x4* keys, Bf16x4* updates,
           Float4* decays, Bf16x4* inputs, unsigned slot_count, const int* slots, const int* positions, Bf16x4* out,
           unsigned* codes, float* scales) {
  Shared& s = shared[0];
  int warp = __shfl_sync(WARP, threadIdx.x / 32, 0);  // The compiler then knows that no warp diverges.
  int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  int request = blockIdx.x / HEADS, head = blockIdx.x % HEADS, top = request * GROUP;
  int kind = warp % 4, own = warp / 4 * ROWS;
  bool convolves = kind < LOW_RANK && own < GROUP;
  unsigned quad = (kind * HEADS + head) * QUADS + lane;  // Its four channels of the convolution.
  int pair = 8 * warp + g;                               // Its two channels of the gates, and its two values.

  // Where this thread's share of a slot's state lies.
  auto input = [&](unsigned slot, unsigned position) { return inputs + ((slot * KEPT + position % KEPT) * (3 * WIDTH / 4) + quad); };
  auto pending = [&](unsigned slot, int row) { return ((slot * KEPT + row) * HEADS + head) * QUADS; };
  auto old_key = [&](unsigned slot, int i) { return pending(slot, lane % 8 * 2 + i) + threadIdx.x / 8; };
  auto old_update = [&](unsigned slot, int i) { return updates[pending(slot, 4 * t + i)].at + pair; };

  griddepcontrol_launch_dependents();
  unsigned slot = min(unsigned(__ldcg(slots + request)), slot_count - 1);
  int first = __ldcg(positions + top);
  Vector up_weights[2][2][DIM / 32];
#pragma unroll
  for (int i = 0; i < 4 * DIM / 32; ++i) {
    int gate = i / 8, channel = head * DIM + 2 * pair + i / 4 % 2;
    up_weights[gate][i / 4 % 2][i % 4] = up[(gate * WIDTH + channel) * (DIM / 8) + i % 4 * 4 + t];
  }
  Bf16x4 weights[TAPS], window[TAPS - 1 + ROWS];
  if (convolves)
#pragma unroll
    for (int i = 0; i < TAPS; ++i) weights[i] = taps[i * (3 * WIDTH / 4) + quad];
  float rate = rates[head], shift[] = {shifts[head * DIM + 2 * pair], shifts[head * DIM + 2 * pair + 1]};
  prefetch_l2(gain + lane);
  prefetch_l2(starts + (slot * HEADS + head));
#pragma unroll
  for (int i = 1; i < TAPS; ++i)
    if (convolves && own == 0) prefetch_l2(input(slot, first - i));
#pragma unroll
  for (int i = 0; i < 2; ++i) prefetch_l2(keys + old_key(slot, i)), prefetch_l2(decays + old_key(slot, i));
#pragma unroll
  for (int i = 0; i < 4; ++i) prefetch_l2(old_update(slot, i));
  if (lane == 0) cp_async_bulk_prefetch_l2(matrices + ((slot * HEADS + head) * DIM + 16 * warp) * QUADS, 16 * DIM * 4);
  griddepcontrol_wait();

  // Two rounds of loads: the first needs no slot. The matrix goes last, so that the rest do not queue behind it.
  slot = __ldcg(slots + request);
  int position = lane < GROUP ? __ldcg(positions + top + lane) : -1;
  float beta = 0;
  if (convolves) {
#pragma unroll
    for (int i = 0; i < TAPS - 1 + ROWS; ++i)  // Clamped, since a branch would make each row wait for the one before.
      window[i] = Qkv::rounded4(qkv, top + min(max(own + i - (TAPS - 1), 0), GROUP - 1), 4 * quad);
  } else if (kind == LOW_RANK) {
    int gate = warp / 4;
    beta = Gates::total(gates, top + lane % GROUP, 2 * DIM + head);
    Bf16x4 rows[GROUP];
#pragma unroll
    for (int row = 0; row < GROUP; ++row) rows[row] = Gates::rounded4(gates, top + row, gate * DIM + 4 * lane);
#pragma unroll
    for (int row = 0; row < GROUP; ++row) ((Bf16x4*)s.low_rank[gate][row])[lane] = rows[row];
  }
  first = __shfl_sync(WARP, position, 0);
  int live = __reduce_add_sync(WARP, position >= 0);
  unsigned home = slot * HEADS + head;
  int start = starts[home];
#pragma unroll
  for (int i = 0; i < TAPS - 1; ++i) {
    int row = own + i - (TAPS - 1);
    if (row < 0) window[i] = {};
    if (convolves && row < 0 && first + row >= 0) window[i] = *input(slot, first + row);
  }
  Bf16x4 old_keys[] = {keys[old_key(slot, 0)], keys[old_key(slot, 1)]};
  Float4 old_decays[] = {decays[old_key(slot, 0)], decays[old_key(slot, 1)]};
  matrices += (home * DIM + 2 * pair) * QUADS + t;
  Float4* pieces = s.matrix[0][0] + threadIdx.x;
  if (first > 0) {
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) cp_async_cg(pieces + i * THREADS, matrices + (i % 2 * QUADS + i / 2 * 4));
  } else {
#pragma unroll 1
    for (int i = 0; i < DIM / 8; ++i) pieces[i * THREADS] = {};
  }
  cp_async_commit_group();

  if (convolves) {
#pragma unroll
    for (int n = 0; n < ROWS; ++n) {
      Float4 mixed = convolved(window + n, weights), normed = {};
      float factor = inverse_norm(mixed, 1, 1e-6f);
      add(normed, mixed, kind == VALUE ? 1 : factor);
      int row = own + n;
      if (row < GROUP) s.vectors[kind][row][lane] = row < live ? normed : Float4{};
      if (row < live) *input(slot, first + row) = window[TAPS - 1 + n];
    }
  } else if (warp == LOW_RANK && lane < GROUP) {
    s.steps[lane] = lane < live ? sigmoid(beta) : 0;
  }

  // The pending rows' part in the matrix is a GEMM of their updates and their decayed keys.
  int count = first > 0 ? min(max(first - start, 0), KEPT) : 0;
  int staying = count + GROUP <= KEPT ? count : 0;
  Float4 whole;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float last = count % 2 ? old_decays[0].at[i] : old_decays[1].at[i];
    last = __shfl_sync(WARP, last, lane / 8 * 8 + max(count - 1, 0) / 2);
    whole.at[i] = count ? last : 0;
  }
  if (lane % 8 == 0) s.pending_decay[threadIdx.x / 8] = whole, s.remaining[threadIdx.x / 8] = decayed({1, 1, 1, 1}, whole, {});
  Float4 two_keys[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) two_keys[i] = lane % 8 * 2 + i < count ? decayed(widened(old_keys[i]), whole, old_decays[i]) : Float4{};
#pragma unroll
  for (int i = 0; i < 4; ++i) s.pending_keys[threadIdx.x / 8 * 4 + i][lane % 8] = cvt_bf16x2(two_keys[0].at[i], two_keys[1].at[i]);
  __syncthreads();

  // The gates' up projections. A thread gets rows 2t and 2t + 1 of its two channels.
  float projected[2][4] = {};
#pragma unroll
  for (int gate = FORGET; gate <= OUTPUT; ++gate) project(projected[gate], up_weights[gate], s.low_rank[gate][g % GROUP]);
  Bf16x4 norm_weight = gain[lane];  // These loads waited for the projections' registers.
  unsigned old_updates[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) old_updates[i] = 4 * t + i < count ? *old_update(slot, i) : 0;
  float through[2][2];  // By row, and by channel.
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    float each[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) each[r] = 2 * t + r < live ? lower_bound * sigmoid((projected[FORGET][2 * c + r] + shift[c]) * rate) : 0;
    float sum = each[0] + each[1];
#pragma unroll
    for (int step = 1; 2 * step < GROUP; step *= 2) {
      float earlier = __shfl_sync(WARP, sum, (lane - step) & 31);
      if (t >= step) sum += earlier;
    }
    through[0][c] = sum - each[1], through[1][c] = sum;
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    int row = 2 * t + r, at = g % 2 * 2;
    if (row >= GROUP) break;
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      s.decays[row][pair / 2].at[at + c] = through[r][c];
      s.output_gates[row][pair / 2].at[at + c] = sigmoid(projected[OUTPUT][2 * c + r]);
    }
#pragma unroll
    for (int of = QUERY; of <= KEY; ++of) {
      const float* x = s.vectors[of][row][pair / 2].at + at;
      s.decayed[of][row][pair / 2].at[g % 2] = cvt_bf16x2(x[0] * exponential(through[r][0]), x[1] * exponential(through[r][1]));
    }
  }
  __syncthreads();

  // Overlaps with later rows are never used. Spare warps repeat the last row's.
#pragma unroll
  for (int first_row = 0; first_row < GROUP; first_row += WARPS / 2) {
    int of = warp % 2, row = min(first_row + warp / 2, GROUP - 1);
    float overlaps[GROUP];
#pragma unroll
    for (int other = 0; other < GROUP; ++other)
      overlaps[other] = warp_dot(s.vectors[of][row][lane], decayed(s.vectors[KEY][other][lane], s.decays[row][lane], s.decays[other][lane]));
#pragma unroll
    for (int other = 0; other < GROUP; ++other)
      if (lane == 0) s.overlaps[of][row][other] = overlaps[other];
  }
  unsigned pending_updates[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pending_updates[i] = cvt_bf16x2(half_of(old_updates[i / 2 * 2], i % 2), half_of(old_updates[i / 2 * 2 + 1], i % 2));
  cp_async_wait_group<0>();

  // A thread holds four neighbouring keys of its two values, 16 keys at a time.
  float read[2][4] = {};
#pragma unroll
  for (int j = 0; j < DIM / 16; ++j) {
    Float4 rows[] = {s.matrix[j][0][threadIdx.x], s.matrix[j][1][threadIdx.x]}, remaining = s.remaining[4 * j + t];
    unsigned matrix[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float now[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) now[i] = rows[i / 2].at[2 * half + i % 2] * remaining.at[2 * half + i % 2];
      Bf16x4 old = *(Bf16x4*)&s.pending_keys[16 * j + g / 2 * 4 + 2 * half + g % 2][2 * t];
      mma_m16n8k16(now, pending_updates, old.at[0], old.at[1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) rows[i / 2].at[2 * half + i % 2] = now[i];
      matrix[2 * half] = cvt_bf16x2(now[0], now[1]), matrix[2 * half + 1] = cvt_bf16x2(now[2], now[3]);
    }
    if (live && !staying) matrices[4 * j] = rows[0], matrices[QUADS + 4 * j] = rows[1];
#pragma unroll
    for (int of = QUERY; of <= KEY; ++of) {
      Bf16x4 x = s.decayed[of][g % GROUP][4 * j + t];
      mma_m16n8k16(read[of], matrix, x.at[0], x.at[1]);
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (int row = 2 * t + i % 2; row < GROUP)
#pragma unroll
      for (int of = QUERY; of <= KEY; ++of) s.read(of, row, pair / 2).at[g % 2 * 2 + i / 2] = read[of][i];
  __syncthreads();

  // Warp r finishes row r, and repeats the few updates before it.
  if (warp >= GROUP) return;
  Float4 found[GROUP] = {}, result = s.read(QUERY, warp, lane), update;
#pragma unroll
  for (int row = 0; row < GROUP; ++row) {
    if (row > warp) break;
    Float4 error = s.vectors[VALUE][row][lane];
    add(error, s.read(KEY, row, lane), -1);
#pragma unroll
    for (int before = 0; before < row; ++before) add(error, found[before], -s.overlaps[KEY][row][before]);
    add(found[row], error, s.steps[row]);
    add(result, update = found[row], s.overlaps[QUERY][warp][row]);
  }
  if (live) {
    unsigned place = pending(slot, staying + warp) + lane;
    Float4 decay = s.decays[warp][lane];
    add(decay, s.pending_decay[lane], staying ? 1 : 0);
    keys[place] = narrowed(s.vectors[KEY][warp][lane]), updates[place] = narrowed(update), decays[place] = decay;
    if (threadIdx.x == 0 && !staying) starts[home] = first;
  }
  float factor = inverse_norm(result, 1.f / (DIM * DIM), eps) * rsqrtf(DIM);  // The queries' scale comes in here.
  Float4 gate = s.output_gates[warp][lane];
#pragma unroll
  for (int i = 0; i < 4; ++i) result.at[i] = warp < live ? result.at[i] * factor * widened(norm_weight).at[i] * gate.at[i] : 0;
  store_activation(out, codes, scales, result, top + warp, head, gridDim.x / HEADS * GROUP);
}
