// The two exchanges of attention under DCP, over a group's mapped buffers, which lamport.cu describes.
// Each does the work on both sides of its hop, so a layer needs no other kernel for them.
//
// Before it waits, it reads only the buffer table.

#include "lamport.cu"

// Sum this rank's terms, [rows, parts, width], and put every rank's sum side by side in `out`. Sizes are in vectors.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    gather_heads(const BufferTable* table, const Vector* terms, Vector* out, int rows, int parts, int width,
                 int row_stride, int part_stride) {
  const int items = rows * width, first = blockIdx.x * THREADS + threadIdx.x, step = gridDim.x * THREADS;
  const long long half_bytes = table->half_bytes, sums_at = table->sums_at;
  int* const turns = table->turns;
  const LamportBuffers buffers(table);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  const int turn = turns[blockIdx.x];
  const long long half = turn * half_bytes + sums_at;
  Nanoseconds began = 0;
  for (int i = first; i < items; i += step) {
    Vector mine = sum_terms(terms + 1ll * (i / width) * row_stride + i % width, parts, part_stride);
    buffers.send_to_all(half + 16ll * i, items, mine);
    if (i == first) began = start_hop();
  }
  simulate_hop(table, began, 16ll * items * (RANKS - 1));

  for (int i = first; i < items; i += step) {
    Received<RANKS> received = receive<RANKS>(buffers.at(half + 16ll * i), items);
#pragma unroll
    for (int peer = 0; peer < RANKS; ++peer) out[(i / width * RANKS + peer) * width + i % width] = received.from[peer];
    empty(buffers.at(half + 16ll * i), RANKS, items);
  }
  __syncthreads();
  pass_turn(turns, turn);
}

constexpr int TILE = 16;  // Vectors, and so threads, in the 128 channels that share an LSE and an FP8 scale.
constexpr int TILES_AT_ONCE = THREADS / TILE;
constexpr float NO_SCORE = -1e30f;  // Where a maximum starts. It is finite so that -inf minus it is not NaN.
constexpr unsigned NEGATIVE_INFINITY = 0xff800000, NOT_A_NUMBER = 0x7fffffff;
static_assert(RANKS <= TILE);

struct Merged {
  Vector values;
  float lse;
};

// Merge one vector of a head's splits. A split without keys may hold anything.
__device__ Merged merge_splits(const Vector* out, int out_stride, const float* lse, int lse_stride, int splits) {
  constexpr int AT_ONCE = 8;
  Floats sum;
  float top = NO_SCORE, mass = 0;
  for (int done = 0; done < splits; done += AT_ONCE) {
    Vector loaded[AT_ONCE];
    float sums[AT_ONCE], new_top = top;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      sums[i] = done + i < splits ? lse[(done + i) * lse_stride] : __uint_as_float(NEGATIVE_INFINITY);
      loaded[i] = done + i < splits ? out[(done + i) * out_stride] : Vector{};
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) new_top = fmaxf(new_top, sums[i]);
    float decay = expf(top - new_top);
    top = new_top;
    mass *= decay;
    sum.scale(decay);
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (done + i >= splits) break;
      float weight = expf(sums[i] - top);
      mass += weight;
      if (weight > 0) sum.add(loaded[i], weight);
    }
  }
  return {sum.scale(1 / fmaxf(mass, 1e-30f)).rounded(), top + logf(mass)};
}

// Merge the splits of all ranks' heads, `out` [rows, splits, RANKS * heads, head_tiles * 128] and `lse`, and send each
// rank its own. Then merge what the ranks have sent, into an `Activation` whose `codes` may be null, and `merged_lse`.
// A block sends and receives the same tiles of the result. Strides are in vectors.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    reduce_heads(const BufferTable* table, const Vector* out, const float* lse, Vector* values,
                 unsigned long long* codes, float* scales, float* merged_lse, int rows, int splits, int heads,
                 int head_tiles, int row_stride, int split_stride) {
  const int row_tiles = heads * head_tiles, tiles = rows * row_tiles;
  const int own_tiles = (tiles - blockIdx.x + gridDim.x - 1) / gridDim.x;
  const int lane = threadIdx.x % TILE, first = threadIdx.x / TILE;
  const long long half_bytes = table->half_bytes, sums_at = table->sums_at;
  int* const turns = table->turns;
  const LamportBuffers buffers(table);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  const int turn = turns[blockIdx.x];
  const long long half = turn * half_bytes + sums_at;
  auto values_at = [&](int tile) { return half + 16ll * (tile * RANKS * TILE + lane); };
  auto lse_at = [&](int tile, int sender) { return half + 16ll * tiles * RANKS * TILE + 4 * (tile * RANKS + sender); };
  Nanoseconds began = 0;
  for (int i = first; i < own_tiles * RANKS; i += TILES_AT_ONCE) {
    int tile = blockIdx.x + i / RANKS * gridDim.x, peer = (buffers.rank + 1 + i) % RANKS;
    int row = tile / row_tiles, place = peer * row_tiles + tile % row_tiles;
    const Vector* vectors = out + 1ll * row * row_stride + place * TILE + lane;
    const float* sums = lse + 1ll * row * splits * RANKS * heads + place / head_tiles;
    Merged merged = merge_splits(vectors, split_stride, sums, RANKS * heads, splits);
    char* buffer = shared->peers[i % RANKS];
    buffers.send(buffer, peer, values_at(tile), TILE, merged.values);
    unsigned bits = merged.lse == merged.lse ? __float_as_uint(merged.lse) : NOT_A_NUMBER;  // Never EMPTY.
    if (lane == 0) st_relaxed_sys(buffer + lse_at(tile, SIMULATED ? peer : buffers.rank), bits);
    if (i == first) began = start_hop();
  }
  __syncthreads();
  pass_turn(turns, turn);
  simulate_hop(table, began, (16ll * TILE + 4) * tiles * (RANKS - 1));

  for (int done = 0; done < own_tiles; done += TILES_AT_ONCE) {  // Lane r of a tile receives rank r's LSE.
    const int tile = blockIdx.x + (done + first) * gridDim.x, row = tile / row_tiles;
    const bool live = tile < tiles, hears_lse = live && lane < RANKS;
    unsigned* word = (unsigned*)buffers.at(lse_at(tile, lane));
    unsigned bits = hears_lse ? ld_relaxed_sys(word) : NEGATIVE_INFINITY;
    Received<RANKS> received = live ? receive<RANKS>(buffers.at(values_at(tile)), TILE) : Received<RANKS>{};
    for (; bits == EMPTY; idle()) bits = ld_relaxed_sys(word);

    float top = fmaxf(__uint_as_float(bits), NO_SCORE);
    for (int step = TILE / 2; step; step /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
    float own_weight = expf(__uint_as_float(bits) - top), mass = 0;
    Floats sum;
#pragma unroll
    for (int peer = 0; peer < RANKS; ++peer) {
      float weight = __shfl_sync(~0u, own_weight, threadIdx.x % 32 - lane + peer);
      mass += weight;
      sum.add(received.from[peer], weight);
    }
    Vector merged = sum.scale(1 / fmaxf(mass, 1e-30f)).rounded();
    int at = tile * TILE + lane;
    if (live) values[at] = merged;
    if (live && at % (head_tiles * TILE) == 0) merged_lse[tile / head_tiles] = top + logf(mass);
    if (codes) quantize(Floats().add(merged), live, codes + at, scales + tile % row_tiles * rows + row);
    if (live) empty(buffers.at(values_at(tile)), RANKS, TILE);
    if (hears_lse) st_relaxed_sys(word, EMPTY);
  }
}
