// A decode pass of KDA in one launch: a block takes REQUESTS requests of GROUP rows through one head of 128, from the
// convolution and the gates' up projections to the gated norm. It works like deltanet.cu.
//
// The requests share one read of the projections' weights, which are as large as a matrix. All that needs no matrix is
// done first, for all of them. Each warp then streams its part of the matrices through its registers, with no barrier.
//
// No block reads what another writes, and the convolution's inputs are written at other positions than are read.
//
// The host defines REQUESTS, GROUP, CHUNK, TAPS, HEADS, THREADS and SHARED_BYTES, and for the terms QKV and GATES their
// _PARTS, the _BYTES of an element, and the strides _ROW and _PART.
//
// Before it waits, it reads its weights, and its slots and first positions. Those two may be stale then, so they
// only choose what is prefetched into L2, and are read again.

#include "ptx.cu"
#include "delta_rule.cu"

using Qkv = Terms<QKV_PARTS, QKV_BYTES, QKV_ROW, QKV_PART>;
using Gates = Terms<GATES_PARTS, GATES_BYTES, GATES_ROW, GATES_PART>;

constexpr int WARPS = THREADS / 32;
constexpr int WIDTH = HEADS * DIM;
constexpr int QUADS = DIM / 4;
constexpr int ROWS = REQUESTS * GROUP;
constexpr int WARP_ROWS = (GROUP + 1) / 2;  // The rows of a request that one warp convolves.
enum { QUERY, KEY, VALUE, KINDS };
enum { FORGET, OUTPUT };  // The two gates.

// Rows are padded against bank conflicts.
struct Shared {
  Float4 vectors[KINDS][ROWS][QUADS + 1];
  Float4 gates[2][ROWS][QUADS + 1];  // The logarithm of each row's own decay, and the output gate.
  union {
    Vector low_rank[2][ROWS][DIM / 8 + 4];
    Float4 reads[REQUESTS][2 * GROUP][QUADS + 1];  // The matrix times `decayed`.
  };
  Bf16x4 decayed[REQUESTS][2 * GROUP][QUADS + 4];  // Queries and then keys, times their decay.
  Float4 pending_decay[REQUESTS][QUADS];  // The logarithm of the decay through all pending rows.
  Float4 pending_factor[REQUESTS][QUADS];  // Its exponential.
  Vector pending_keys[REQUESTS][DIM / 16][32];  // Decayed, as each lane's operands for 16 channels.
  Bf16x4 gain[QUADS];
  float overlaps[2][ROWS][GROUP];  // Of the queries and the keys with the keys, decayed from one row to the other.
  float betas[ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && GROUP <= 8 && ROWS <= 32 && CHUNK == 16 && WARPS == 8 &&
              GROUP + TAPS <= CHUNK);
extern __shared__ Shared shared[];

// What a thread loads of one request, apart from its matrix and updates.
struct Loaded {
  // The convolution's inputs, from this pass and from earlier ones.
  Bf16x4 fresh[TAPS - 1 + WARP_ROWS], cached[TAPS - 1];
  Bf16x4 keys[2];  // Four channels of two pending rows.
  Float4 decays[2];
};

__device__ Float4 decayed(Float4 x, Float4 to, Float4 from) {
#pragma unroll
  for (int i = 0; i < 4; ++i) x.at[i] *= exponential(to.at[i] - from.at[i]);
  return x;
}

// Decays the first `count` pending keys to the last one's row.
__device__ void store_pending_keys(int request, const Loaded& loaded, int count) {
  Shared& s = shared[0];
  int lane = threadIdx.x % 32, quad = threadIdx.x / 8, rows = lane % 8;
  Float4 last_decay, keys[2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float last = count % 2 ? loaded.decays[0].at[i] : loaded.decays[1].at[i];
    last = __shfl_sync(FULL_MASK, last, lane / 8 * 8 + max(count - 1, 0) / 2);
    last_decay.at[i] = count ? last : 0;
  }
  if (rows == 0) {
    s.pending_decay[request][quad] = last_decay;
    s.pending_factor[request][quad] = decayed({1, 1, 1, 1}, last_decay, {});
  }
#pragma unroll
  for (int i = 0; i < 2; ++i)
    keys[i] = 2 * rows + i < count ? decayed(widened(loaded.keys[i]), last_decay, loaded.decays[i]) : Float4{};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    s.pending_keys[request][quad / 4][quad % 4 * 8 + i % 2 * 4 + rows / 2].words[i / 2 * 2 + rows % 2] =
        cvt_bf16x2(keys[0].at[i], keys[1].at[i]);
}

// One warp decays a row's query or key, and finds its overlaps. Those with later rows are never used.
__device__ void store_overlaps(int kind, int row) {
  Shared& s = shared[0];
  int lane = threadIdx.x % 32;
  int request = row / GROUP;
  int request_row = request * GROUP;
  Float4 x = s.vectors[kind][row][lane], own_decay = {}, cumulative = {};
#pragma unroll
  for (int other = 0; other < GROUP; ++other)
    add(own_decay, s.gates[FORGET][request_row + other][lane], request_row + other <= row);
  float overlaps[GROUP];
#pragma unroll
  for (int other = 0; other < GROUP; ++other) {
    add(cumulative, s.gates[FORGET][request_row + other][lane], 1);
    overlaps[other] = warp_dot(x, decayed(s.vectors[KEY][request_row + other][lane], own_decay, cumulative));
  }
  s.decayed[request][kind * GROUP + row - request_row][lane] = narrowed(decayed(x, own_decay, {}));
#pragma unroll
  for (int other = 0; other < GROUP; ++other)
    if (lane == 0) s.overlaps[kind][row][other] = overlaps[other];
}

// Applies the pending rows, which is a GEMM of their updates and keys, and multiplies by the decayed queries and keys.
// A thread holds four neighbouring keys of its two values, 16 keys at a time. `matrix_out` gets the matrix, unless it
// is null.
__device__ void read_matrix(int request, const Float4 (&fragments)[DIM / 16][2], const unsigned (&old_updates)[4],
                            Float4* matrix_out) {
  constexpr int TILES = (2 * GROUP + 7) / 8;
  Shared& s = shared[0];
  int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  int pair = threadIdx.x / 4;
  unsigned updates[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    updates[i] = cvt_bf16x2(unpack_bf16(old_updates[i / 2 * 2], i % 2), unpack_bf16(old_updates[i / 2 * 2 + 1], i % 2));
  float reads[TILES][4] = {};
#pragma unroll
  for (int j = 0; j < DIM / 16; ++j) {
    Float4 rows[2], pending_factor = s.pending_factor[request][4 * j + t];
    Vector keys = s.pending_keys[request][j][lane];
    unsigned matrix[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float now[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        now[i] = fragments[j][i / 2].at[2 * half + i % 2] * pending_factor.at[2 * half + i % 2];
      mma_m16n8k16(now, updates, keys.words[2 * half], keys.words[2 * half + 1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) rows[i / 2].at[2 * half + i % 2] = now[i];
      matrix[2 * half] = cvt_bf16x2(now[0], now[1]);
      matrix[2 * half + 1] = cvt_bf16x2(now[2], now[3]);
    }
    if (matrix_out) {
      matrix_out[4 * j] = rows[0];
      matrix_out[QUADS + 4 * j] = rows[1];
    }
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      Bf16x4 x = s.decayed[request][(8 * tile + g) % (2 * GROUP)][4 * j + t];
      mma_m16n8k16(reads[tile], matrix, x.at[0], x.at[1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i)
    if (int row = i / 4 * 8 + 2 * t + i % 2; row < 2 * GROUP)
      s.reads[request][row][pair / 2].at[g % 2 * 2 + i / 2 % 2] = reads[i / 4][i % 4];
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    decode(const char* qkv, const char* gates, const Bf16x4* taps, const Vector* up, const float* rates,
           const float* shifts, float lower_bound, const Bf16x4* gain, float eps, Float4* matrices, int* starts,
           Bf16x4* keys, Bf16x4* updates, Float4* decays, Bf16x4* inputs, unsigned slot_count, const int* slots,
           const int* positions, Bf16x4* out, unsigned* codes, float* scales, int requests) {
  Shared& s = shared[0];
  int warp = __shfl_sync(FULL_MASK, threadIdx.x / 32, 0);  // The compiler then knows that no warp diverges.
  int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  int head = blockIdx.x % HEADS;
  int first_request = blockIdx.x / HEADS * REQUESTS;
  int first_row = first_request * GROUP;
  int rows = requests * GROUP;
  int kind = warp % 4, own_row = warp / 4 * WARP_ROWS;
  bool convolves = kind < KINDS && own_row < GROUP;
  unsigned quad = (kind * HEADS + head) * QUADS + lane;  // Its four channels of the convolution.
  int pair = 8 * warp + g;                               // Its two channels of the gates, and its two values.

  // The last block may have too few requests. It loads the last one's inputs again, and treats them as padding.
  auto existing = [&](int request) { return min(first_request + request, requests - 1); };
  // Where this thread's share of a slot's state lies.
  auto input = [&](unsigned slot, unsigned position) {
    return inputs + ((slot * CHUNK + position % CHUNK) * (3 * WIDTH / 4) + quad);
  };
  auto pending = [&](unsigned slot, int row) { return ((slot * CHUNK + row) * HEADS + head) * QUADS; };
  auto old_key = [&](unsigned slot, int i) { return pending(slot, lane % 8 * 2 + i) + threadIdx.x / 8; };
  auto matrix_row = [&](unsigned slot, int value) { return matrices + ((slot * HEADS + head) * DIM + value) * QUADS; };

  // Lane r holds what is known of request r, and `from_lane` fetches it.
  auto from_lane = [](int request, int value) { return __shfl_sync(FULL_MASK, value, request); };
  int lane_request = existing(lane % REQUESTS);
  griddepcontrol_launch_dependents();
  unsigned lane_slot = min(unsigned(__ldcg(slots + lane_request)), slot_count - 1);
  int lane_first = __ldcg(positions + lane_request * GROUP);
  Vector up_weights[2][2][DIM / 32];
#pragma unroll
  for (int i = 0; i < 4 * DIM / 32; ++i) {
    int gate = i / 8, channel = head * DIM + 2 * pair + i / 4 % 2;
    up_weights[gate][i / 4 % 2][i % 4] = up[(gate * WIDTH + channel) * (DIM / 8) + i % 4 * 4 + t];
  }
  Bf16x4 weights[TAPS];
  if (convolves)
#pragma unroll
    for (int i = 0; i < TAPS; ++i) weights[i] = taps[i * (3 * WIDTH / 4) + quad];
  float rate = rates[head];
  float shift[] = {shifts[head * DIM + 2 * pair], shifts[head * DIM + 2 * pair + 1]};
  if (threadIdx.x < DIM / 8) cp_async_cg(s.gain + 2 * lane, gain + 2 * lane);
  cp_async_commit_group();
  prefetch_l2(starts + (lane_slot * HEADS + head));
#pragma unroll 1
  for (int request = 0; request < REQUESTS; ++request) {
    unsigned slot = from_lane(request, lane_slot);
    unsigned first = from_lane(request, lane_first);
#pragma unroll
    for (int i = 1; i < TAPS; ++i)
      if (convolves && own_row == 0) prefetch_l2(input(slot, first - i));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      prefetch_l2(keys + old_key(slot, i));
      prefetch_l2(decays + old_key(slot, i));
    }
  }
  auto prefetch_matrix = [&](unsigned slot) {
#pragma unroll
    for (int i = 0; i < 2; ++i) prefetch_l2(updates + old_key(slot, i));
    if (lane == 0) cp_async_bulk_prefetch_l2(matrix_row(slot, 16 * warp), 16 * DIM * 4);
  };
  bool few_blocks = requests * HEADS <= 128;  // The matrices of more would hold up the loads that are needed first.
  if (few_blocks) prefetch_matrix(from_lane(0, lane_slot));
  griddepcontrol_wait();

  lane_slot = __ldcg(slots + lane_request);
  int position = lane < ROWS && first_row + lane < rows ? __ldcg(positions + first_row + lane) : -1;  // Of row `lane`.
  // Rows are clamped, since a branch would make each row wait for the one before.
  auto load_fresh = [&](Loaded& loaded, int request) {
    if (convolves)
#pragma unroll
      for (int i = 0; i < TAPS - 1 + WARP_ROWS; ++i)
        loaded.fresh[i] =
            Qkv::rounded4(qkv, existing(request) * GROUP + min(max(own_row + i - (TAPS - 1), 0), GROUP - 1), 4 * quad);
  };
  auto load_state = [&](Loaded& loaded, int request) {
    unsigned slot = from_lane(request, lane_slot);
    unsigned first = from_lane(request, lane_first);
#pragma unroll
    for (int i = 0; i < TAPS - 1; ++i)
      if (convolves) loaded.cached[i] = *input(slot, first + min(own_row + i - (TAPS - 1), -1));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      loaded.keys[i] = keys[old_key(slot, i)];
      loaded.decays[i] = decays[old_key(slot, i)];
    }
  };
  Loaded next;
  load_fresh(next, 0);
  if (kind == KINDS) {
    int gate = warp / 4;
    float beta_logit = Gates::total(gates, min(first_row + lane % ROWS, rows - 1), 2 * DIM + head);
#pragma unroll
    for (int from = 0; from < ROWS; from += 8) {
      Bf16x4 low_rank[8];
#pragma unroll
      for (int i = 0; i < 8 && from + i < ROWS; ++i)
        low_rank[i] = Gates::rounded4(gates, min(first_row + from + i, rows - 1), gate * DIM + 4 * lane);
#pragma unroll
      for (int i = 0; i < 8 && from + i < ROWS; ++i) ((Bf16x4*)s.low_rank[gate][from + i])[lane] = low_rank[i];
    }
    if (gate == FORGET && lane < ROWS) s.betas[lane] = position >= 0 ? sigmoid(beta_logit) : 0;
  }
  lane_first = from_lane(lane % REQUESTS * GROUP, position);
  unsigned live_rows = __reduce_add_sync(FULL_MASK, unsigned(position >= 0) << lane);
  auto live = [&](int row) { return live_rows >> row & 1; };
  int lane_start = starts[lane_slot * HEADS + head];
  load_state(next, 0);
  if (!few_blocks) prefetch_matrix(from_lane(0, lane_slot));
  __syncthreads();

  // The gates' up projections. A thread gets rows 2t and 2t + 1 of every eight, for its two channels.
#pragma unroll
  for (int from = 0; from < ROWS; from += 8) {
    float projected[2][4] = {};
#pragma unroll
    for (int gate = FORGET; gate <= OUTPUT; ++gate)
      project(projected[gate], up_weights[gate], s.low_rank[gate][min(from + g, ROWS - 1)]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int row = from + 2 * t + i % 2, at = g % 2 * 2 + i / 2;
      float decay = lower_bound * sigmoid((projected[FORGET][i] + shift[i / 2]) * rate);
      float gate = sigmoid(projected[OUTPUT][i]);
      if (row < ROWS) {
        s.gates[FORGET][row][pair / 2].at[at] = live(row) ? decay : 0;
        s.gates[OUTPUT][row][pair / 2].at[at] = gate;
      }
    }
  }

  int lane_count = lane_first > 0 ? min(max(lane_first - lane_start, 0), CHUNK) : 0;  // Of pending rows.
  Float4 fragments[DIM / 16][2];  // These take the registers of `up_weights`.
  unsigned old_updates[4];
  auto load_matrix = [&](int request) {
    unsigned slot = from_lane(request, lane_slot);
    int count = from_lane(request, lane_count);
#pragma unroll
    for (int i = 0; i < 4; ++i) old_updates[i] = 4 * t + i < count ? updates[pending(slot, 4 * t + i)].at[pair] : 0;
    const Float4* first = matrix_row(slot, 2 * pair) + t;
    if (from_lane(request, lane_first) > 0) {
#pragma unroll
      for (int i = 0; i < DIM / 8; ++i) fragments[i / 2][i % 2] = first[i % 2 * QUADS + i / 2 * 4];
    } else {
#pragma unroll
      for (int i = 0; i < DIM / 8; ++i) fragments[i / 2][i % 2] = {};
    }
  };
  if (REQUESTS == 1) load_matrix(0);  // With more, `next` needs the registers.

#pragma unroll 1
  for (int request = 0; request < REQUESTS; ++request) {
    Loaded loaded = next;
    if (request + 1 < REQUESTS) {
      load_fresh(next, request + 1);
      load_state(next, request + 1);
    }
    unsigned slot = from_lane(request, lane_slot);
    int first = from_lane(request, lane_first);
    if (convolves) {
#pragma unroll
      for (int i = 0; i < TAPS - 1; ++i)
        if (int row = own_row + i - (TAPS - 1); row < 0)
          loaded.fresh[i] = first + row >= 0 ? loaded.cached[i] : Bf16x4{};
#pragma unroll
      for (int n = 0; n < WARP_ROWS; ++n) {
        Float4 mixed = convolved(loaded.fresh + n, weights), normed = {};
        float factor = inverse_norm(mixed, 1, 1e-6f);
        add(normed, mixed, kind == VALUE ? 1 : factor);
        int row = request * GROUP + own_row + n;
        if (own_row + n < GROUP) s.vectors[kind][row][lane] = live(row) ? normed : Float4{};
        if (own_row + n < GROUP && live(row)) *input(slot, first + own_row + n) = loaded.fresh[TAPS - 1 + n];
      }
    }
    store_pending_keys(request, loaded, from_lane(request, lane_count));
  }
  if (REQUESTS > 1) load_matrix(0);
  __syncthreads();

#pragma unroll 1
  for (int row = warp / 2; row < ROWS; row += WARPS / 2) store_overlaps(warp % 2, row);
  cp_async_wait_group<0>();
  __syncthreads();

#pragma unroll 1
  for (int request = 0; request < REQUESTS; ++request) {
    Float4* matrix_out = matrix_row(from_lane(request, lane_slot), 2 * pair) + t;
    bool written = live(request * GROUP) && !count_still_pending(from_lane(request, lane_count), GROUP);
    read_matrix(request, fragments, old_updates, written ? matrix_out : nullptr);
    if (request + 1 < REQUESTS) load_matrix(request + 1);
  }
  __syncthreads();

  // A warp finishes a row, and repeats the few updates before it.
#pragma unroll 1
  for (int row = warp; row < min(ROWS, rows - first_row); row += WARPS) {
    int request = row / GROUP;
    int request_row = request * GROUP;
    int number = row - request_row;
    Float4 row_updates[GROUP] = {}, result = s.reads[request][QUERY * GROUP + number][lane], update, decay = {};
#pragma unroll
    for (int n = 0; n < GROUP; ++n) {
      if (n > number) break;
      Float4 error = s.vectors[VALUE][request_row + n][lane];
      add(error, s.reads[request][KEY * GROUP + n][lane], -1);
#pragma unroll
      for (int before = 0; before < n; ++before)
        add(error, row_updates[before], -s.overlaps[KEY][request_row + n][before]);
      add(row_updates[n], error, s.betas[request_row + n]);
      add(result, update = row_updates[n], s.overlaps[QUERY][row][n]);
      add(decay, s.gates[FORGET][request_row + n][lane], 1);
    }
    unsigned slot = from_lane(request, lane_slot);
    int first = from_lane(request, lane_first);
    int still_pending = count_still_pending(from_lane(request, lane_count), GROUP);
    if (live(request_row)) {
      unsigned place = pending(slot, still_pending + number) + lane;
      add(decay, s.pending_decay[request][lane], still_pending ? 1 : 0);
      keys[place] = narrowed(s.vectors[KEY][row][lane]);
      updates[place] = narrowed(update);
      decays[place] = decay;
      if (number == 0 && lane == 0 && !still_pending) starts[slot * HEADS + head] = first;
    }
    float factor = inverse_norm(result, 1.f / (DIM * DIM), eps) * rsqrtf(DIM);  // The queries' scale comes in here.
    Float4 gate = s.gates[OUTPUT][row][lane];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      result.at[i] = live(row) ? result.at[i] * factor * widened(s.gain[lane]).at[i] * gate.at[i] : 0;
    store_activation(out, codes, scales, result, first_row + row, head, rows);
  }
}
