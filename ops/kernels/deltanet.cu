// A decode pass of Gated DeltaNet in one launch: a block takes one request's GROUP rows through one head of 128.
// It is CUDA C++ because a block's many small steps must hide behind the reading of its matrix.
//
// No block reads what another writes. Heads that share keys each keep their own copy of the pending ones, and the
// convolution's inputs are written at other positions than are read.
//
// The host defines GROUP, KEPT, TAPS, HEADS, KEY_HEADS, THREADS and SHARED_BYTES, and for the terms X and AB their
// _PARTS, the _BYTES of an element, and the strides _ROW and _PART.
//
// Before it waits, it reads its weights.

#include "ptx.cu"

constexpr int DIM = 128, WARPS = THREADS / 32, CHANNELS = (2 * KEY_HEADS + HEADS) * DIM;
constexpr int ROWS = (GROUP + 1) / 2;
enum { QUERY, KEY, VALUE, DECAY };  // A warp prepares one of these: of the first three, ROWS rows.

struct alignas(8) Narrow {  // Four bfloat16.
  unsigned at[2];
};
struct alignas(16) Wide {
  float at[4];
};

struct Shared {
  Wide matrix[DIM / 16][2][THREADS];      // Each thread's own pieces.
  Narrow vectors[3][GROUP][DIM / 4 + 4];  // Queries, keys and values.
  alignas(8) unsigned pending_keys[DIM][KEPT / 2];
  float overlaps[2][8][8];  // Of the queries and the keys with the keys, decayed from one row to the other.
  float decays[8], steps[8];

  // The matrix times a query or a key. Each warp leaves its values where its pieces were, so that three blocks fit.
  __device__ Wide& read(int kind, int row, int quad) { return matrix[row][kind][quad / 4 * 32 + quad]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && GROUP <= 8 && KEPT == 16 && WARPS == 8 && GROUP + TAPS <= KEPT);
extern __shared__ Shared shared[];

__device__ Wide widened(Narrow x) {
  return {half_of(x.at[0], 0), half_of(x.at[0], 1), half_of(x.at[1], 0), half_of(x.at[1], 1)};
}
__device__ Narrow narrowed(Wide x) { return {cvt_bf16x2(x.at[0], x.at[1]), cvt_bf16x2(x.at[2], x.at[3])}; }

__device__ void add(Wide& total, Wide x, float factor) {
#pragma unroll
  for (int i = 0; i < 4; ++i) total.at[i] += x.at[i] * factor;
}

// One over the root of: the sum of the warp's squares times `factor`, plus `eps`.
__device__ float inverse_norm(Wide x, float factor, float eps) {
  float sum = x.at[0] * x.at[0] + x.at[1] * x.at[1] + x.at[2] * x.at[2] + x.at[3] * x.at[3];
#pragma unroll
  for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(WARP, sum, step);
  return rsqrtf(sum * factor + eps);
}

__device__ Wide total_x(const char* x, int row, int channel) {
  Wide total;
#pragma unroll
  for (int part = 0; part < X_PARTS; ++part) {
    const char* at = x + (row * X_ROW + channel) * X_BYTES + part * X_PART * X_BYTES;
    Wide term = X_BYTES == 4 ? *(const Wide*)at : widened(*(const Narrow*)at);
    if (part) add(term, total, 1);
    total = term;
  }
  return total;
}

__device__ float total_ab(const char* ab, int row, int channel) {
  float total = 0;
#pragma unroll
  for (int part = 0; part < AB_PARTS; ++part) {
    const char* at = ab + (row * AB_ROW + channel) * AB_BYTES + part * AB_PART * AB_BYTES;
    total += AB_BYTES == 4 ? *(const float*)at : half_of(*(const unsigned short*)at, 0);
  }
  return total;
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    decode(const char* x, const char* ab, const Narrow* taps, const float* rate, const float* shift, const Narrow* gain,
           float eps, Wide* matrices, int* starts, Narrow* keys, Narrow* updates, float* decays, Narrow* inputs,
           const int* slots, const int* positions, Narrow* out, unsigned* codes, float* scales) {
  Shared& s = shared[0];
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  int request = blockIdx.x / HEADS, head = blockIdx.x % HEADS, top = request * GROUP;
  int kind = warp % 4, own = warp / 4 * ROWS;
  bool convolves = kind < DECAY && own < GROUP;
  unsigned quad = (kind < VALUE ? kind * KEY_HEADS + head / (HEADS / KEY_HEADS) : 2 * KEY_HEADS + head) * 32 + lane;
  griddepcontrol_launch_dependents();
  Narrow weights[TAPS], window[TAPS - 1 + ROWS] = {};
  if (convolves)
#pragma unroll
    for (int i = 0; i < TAPS; ++i) weights[i] = taps[i * (CHANNELS / 4) + quad];
  float slope = rate[head], a = shift[head], b = 0;
  griddepcontrol_wait();

  // Two rounds of loads: the first needs no slot. The matrix goes last, so that the rest do not queue behind it.
  unsigned slot = __ldcg(slots + request);
  int position = lane < GROUP ? __ldcg(positions + top + lane) : -1;
  if (convolves) {
#pragma unroll
    for (int i = 0; i < TAPS - 1 + ROWS; ++i)
      if (unsigned row = own + i - (TAPS - 1); row < GROUP) window[i] = narrowed(total_x(x, top + row, 4 * quad));
  } else if (warp == DECAY && lane < GROUP) {
    a += total_ab(ab, top + lane, head), b = total_ab(ab, top + lane, HEADS + head);
  }
  int first = __shfl_sync(WARP, position, 0), live = __reduce_add_sync(WARP, position >= 0);
  unsigned home = slot * HEADS + head, pending = slot * KEPT * HEADS + head;
  auto input = [&](unsigned position) { return inputs + ((slot * KEPT + position % KEPT) * (CHANNELS / 4) + quad); };
  int start = starts[home];
  float decay = decays[pending + lane % KEPT * HEADS];
#pragma unroll
  for (int i = 0; i < TAPS - 1; ++i)
    if (int row = own + i - (TAPS - 1); convolves && row < 0 && first + row >= 0) window[i] = *input(first + row);
  const Narrow* key = keys + ((pending + lane % 8 * 2 * HEADS) * (DIM / 4) + threadIdx.x / 8);
  const unsigned* update_pair = updates->at + ((pending + 4 * t * HEADS) * (DIM / 2) + 8 * warp + g);
  Narrow old_keys[] = {key[0], key[HEADS * DIM / 4]};
  unsigned old_updates[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) old_updates[i] = update_pair[i * HEADS * DIM / 2];
  matrices += (home * DIM + 16 * warp + 2 * g) * (DIM / 4) + t;
  Wide* pieces = s.matrix[0][0] + threadIdx.x;
  if (first > 0) {
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) cp_async_cg(pieces + i * THREADS, matrices + (i % 2 * (DIM / 4) + i / 2 * 4));
  } else {
#pragma unroll 1
    for (int i = 0; i < DIM / 8; ++i) pieces[i * THREADS] = {};
  }
  cp_async_commit_group();

  if (convolves) {
#pragma unroll
    for (int n = 0; n < ROWS; ++n) {
      Wide mixed = {}, normed = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap)
          mixed.at[i] += widened(window[n + tap]).at[i] * widened(weights[tap]).at[i];
        mixed.at[i] *= sigmoid(mixed.at[i]);
      }
      float factor = inverse_norm(mixed, 1, 1e-6f);
      add(normed, mixed, kind == VALUE ? 1 : factor);
      int row = own + n;
      if (row < GROUP) s.vectors[kind][row][lane] = row < live ? narrowed(normed) : Narrow{};
      if (row < live && (kind == VALUE || head % (HEADS / KEY_HEADS) == 0)) *input(first + row) = window[TAPS - 1 + n];
    }
  } else if (warp == DECAY) {
    float through = lane < live ? slope * (fmaxf(a, 0) + log1pf(exponential(-fabsf(a)))) : 0;
#pragma unroll
    for (int step = 1; step < GROUP; step *= 2) {
      float lower = __shfl_sync(WARP, through, (lane - step) & 31);
      if (lane >= step) through += lower;
    }
    if (lane < 8) s.decays[lane] = through, s.steps[lane] = lane < live ? sigmoid(b) : 0;
  }

  // The pending rows' part in the matrix, as a product of their decayed updates and their keys.
  int count = first > 0 ? max(first - start, 0) : 0;
  float whole = __shfl_sync(WARP, decay, (count - 1) & 31), added[2][4];
  whole = count ? whole : 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float left = exponential(whole - __shfl_sync(WARP, decay, 4 * t + i));
#pragma unroll
    for (int line = 0; line < 2; ++line) added[line][i] = 4 * t + i < count ? half_of(old_updates[i], line) * left : 0;
    unsigned low = lane % 8 * 2 < count ? old_keys[0].at[i / 2] >> i % 2 * 16 & 0xffff : 0;
    unsigned high = lane % 8 * 2 + 1 < count ? old_keys[1].at[i / 2] >> i % 2 * 16 : 0;
    s.pending_keys[threadIdx.x / 8 * 4 + i][lane % 8] = low | high << 16;
  }
  unsigned left_side[] = {cvt_bf16x2(added[0][0], added[0][1]), cvt_bf16x2(added[1][0], added[1][1]),
                          cvt_bf16x2(added[0][2], added[0][3]), cvt_bf16x2(added[1][2], added[1][3])};
  int staying = count + GROUP <= KEPT ? count : 0;
  float remaining = exponential(whole), read[2][4] = {}, overlaps[4] = {};
  Wide gate = total_x(x, top + warp % GROUP, CHANNELS + head * DIM + 4 * lane), weight = widened(gain[lane]);
  __syncthreads();
  cp_async_wait_group<0>();

  // A thread holds four neighbouring keys of two neighbouring values, 16 keys at a time.
#pragma unroll
  for (int j = 0; j < DIM / 16; ++j) {
    Wide lines[] = {s.matrix[j][0][threadIdx.x], s.matrix[j][1][threadIdx.x]};
    unsigned matrix[4];
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      float now[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) now[i] = lines[i / 2].at[2 * pair + i % 2] * remaining;
      Narrow old = *(Narrow*)&s.pending_keys[16 * j + g / 2 * 4 + 2 * pair + g % 2][2 * t];
      mma_m16n8k16(now, left_side, old.at[0], old.at[1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) lines[i / 2].at[2 * pair + i % 2] = now[i];
      matrix[2 * pair] = cvt_bf16x2(now[0], now[1]), matrix[2 * pair + 1] = cvt_bf16x2(now[2], now[3]);
    }
    if (live && !staying) matrices[4 * j] = lines[0], matrices[DIM / 4 + 4 * j] = lines[1];
    Narrow q = s.vectors[QUERY][g % GROUP][4 * j + t], k = s.vectors[KEY][g % GROUP][4 * j + t];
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
  Wide found[GROUP] = {}, result = {}, update;
  add(result, s.read(QUERY, warp, lane), exponential(s.decays[warp]));
#pragma unroll
  for (int row = 0; row < GROUP; ++row) {
    if (row > warp) break;
    Wide error = widened(s.vectors[VALUE][row][lane]);
    add(error, s.read(KEY, row, lane), -exponential(s.decays[row]));
#pragma unroll
    for (int before = 0; before < row; ++before) add(error, found[before], -s.overlaps[KEY][row][before]);
    add(found[row], error, s.steps[row]);
    add(result, update = found[row], s.overlaps[QUERY][warp][row]);
  }
  if (live) {
    unsigned place = pending + (staying + warp) * HEADS;
    keys[place * (DIM / 4) + lane] = s.vectors[KEY][warp][lane], updates[place * (DIM / 4) + lane] = narrowed(update);
    if (lane == 0) decays[place] = (staying ? whole : 0) + s.decays[warp];
    if (threadIdx.x == 0 && !staying) starts[home] = first;
  }
  float factor = inverse_norm(result, 1.f / (DIM * DIM), eps) * rsqrtf(DIM);  // The queries' scale comes in here.
#pragma unroll
  for (int i = 0; i < 4; ++i)
    result.at[i] = warp < live ? result.at[i] * factor * weight.at[i] * gate.at[i] * sigmoid(gate.at[i]) : 0;
  int at = ((top + warp) * HEADS + head) * (DIM / 4) + lane;
  result = widened(out[at] = narrowed(result));
  if (!codes) return;
  float most = 1e-10f;
#pragma unroll
  for (int i = 0; i < 4; ++i) most = fmaxf(most, fabsf(result.at[i]));
#pragma unroll
  for (int step = 1; step < 32; step *= 2) most = fmaxf(most, __shfl_xor_sync(WARP, most, step));
  float scale = most / 448, inverse = 1 / scale, *v = result.at;
  codes[at] = cvt_e4m3x2(v[0] * inverse, v[1] * inverse) | cvt_e4m3x2(v[2] * inverse, v[3] * inverse) << 16;
  if (lane == 0) scales[head * (gridDim.x / HEADS * GROUP) + top + warp] = scale;
}
