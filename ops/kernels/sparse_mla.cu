// Sparse MLA for 64 heads at a time, at the published widths. With so many heads it is bound by the tensor cores.
//
// A work item is 64 heads of one row over every n-th tile of its selected keys. Blocks are persistent and
// warp-specialised. Tiles pass through four warpgroups:
//
//   the producer   gathers a tile of 64 keys into a stage of shared memory, as they are cached
//   the scorer     multiplies it by the queries, and leaves the softmax's weights in place of its RoPE part
//   two consumers  multiply its latents by the weights, each for half of the channels
//
// Both GEMMs are transposed: keys and values are the left operand, which `wgmma` can take from registers. FP8 is
// widened to float16 on the way there, so a wide copy of the tile never takes room or bandwidth in shared memory.
//
// The host defines HEADS, FP8 and INTO. With INTO, `out` and `lse` hold attention over other keys, and the
// softmax carries on from there.
//
// Before it waits, it reads nothing.

#include "ptx.cu"

constexpr int RANK = 512, ROPE = 64, QUERIES = 64, KEYS = 64;
constexpr int ROW_BYTES = 128, SLAB = 64 * ROW_BYTES;  // A slab holds 128 bytes of each of 64 vectors.
constexpr int CHANNEL_BYTES = FP8 ? 1 : 2;
constexpr int LATENT_BYTES = RANK * CHANNEL_BYTES;
constexpr int LATENT_SLABS = LATENT_BYTES / ROW_BYTES;
constexpr int QUERY_BYTES = (RANK + ROPE) * 2;
constexpr int QUERY_SLABS = QUERY_BYTES / ROW_BYTES;
constexpr int STEPS = (RANK + ROPE) / 16;  // Of the scores' GEMM.
constexpr int STAGES = FP8 ? 3 : 2;        // As many as fit.
constexpr int HEAD_GROUPS = HEADS / QUERIES, MAX_ITEMS = 32;
constexpr int SCORER_BARRIER = 1;

// For each thread. The four warpgroups have 512 between them, and the scorer needs more when it widens keys.
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = FP8 ? 176 : 192;
constexpr int SCORER_REGISTERS = 512 - PRODUCER_REGISTERS - 2 * CONSUMER_REGISTERS;

constexpr float LOG2E = 1.44269504f;
// The running maximum is raised only when a score passes it by this much, in base 2. Float16 holds 2 ** 15.
constexpr float RESCALE_THRESHOLD = 15;
// The running maximum starts at most this far below an earlier result's LSE, so that float32 holds that result's
// weight.
constexpr float HEADROOM = 60;

struct alignas(16) Item {
  int queries;    // Which 64 queries of `q`.
  int first_key;  // Where its first tile starts in the row's selection.
  int count;      // The keys that the row selects.
  int result;     // Which 64 vectors of `out`.
};

__device__ const char* queries_of(const Item& item, const char* q) {
  return q + size_t(item.queries) * QUERIES * QUERY_BYTES;
}

struct Shared {
  char queries[QUERY_SLABS][SLAB];
  char tiles[STAGES][LATENT_SLABS + 1][SLAB];  // The last slab has the RoPE part, and later the weights.
  float key_scales[STAGES][KEYS];

  // These hold a number for each head.
  float2 corrections[STAGES][QUERIES / 2];  // What to multiply the sums by before this tile, if `rescale`.
  float2 normalizers[STAGES + 1][QUERIES / 2];  // By item. The scorer is at most STAGES items ahead of the consumers.
  float2 running_maxima[4][QUERIES / 2];  // Each warp's copy of the running maxima.
  float2 warp_maxima[4][QUERIES / 2], warp_exp_sums[4][QUERIES / 2];

  Item items[MAX_ITEMS];
  Mbarrier loaded[STAGES], scored[STAGES], summed[STAGES];
  int rescale[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == 512 && HEADS % QUERIES == 0);
extern __shared__ __align__(1024) Shared shared[];

// A warpgroup's place in the ring of stages.
struct PipelineState {
  int stage = 0, parity = 0;
  __device__ void advance() {
    if (++stage < STAGES) return;
    stage = 0;
    parity ^= 1;
  }
};

__device__ void wait_for(Mbarrier& barrier, int parity) {
  while (!mbarrier_try_wait(barrier, parity)) {}
}
__device__ float minus_infinity() { return __int_as_float(0xff800000); }

// ---- The producer ----

struct Keys {
  const char *latents, *ropes;
  const float* scales;
  const int* selection;
  int width, stride;  // The length of a row of `selection`, and the keys from one of an item's tiles to the next.

  // Eight threads move the same four keys of a tile. These are their cache rows.
  __device__ int4 cache_rows(int queries, int first_key) const {
    const int* row = selection + size_t(queries / HEAD_GROUPS) * width;
    return __ldcg((const int4*)(row + min(first_key + int(threadIdx.x % 128 / 8 * 4), width - 4)));
  }
};

__device__ void load_tiles(const Keys& keys, const char* q, int items, int4 rows) {
  const int own_key = threadIdx.x % 128 / 8 * 4, chunk = threadIdx.x % 8;
  PipelineState pipeline;
  for (int item_index = 0; item_index < items; ++item_index) {
    const Item item = shared->items[item_index];
    if (item_index > 0 && threadIdx.x % 128 == 0) cp_async_bulk_prefetch_l2(queries_of(item, q), QUERIES * QUERY_BYTES);
    for (int first = item.first_key; first < item.count; first += keys.stride, pipeline.advance()) {
      const int live = item.count - first - own_key;
      const unsigned row[4] = {unsigned(rows.x), unsigned(rows.y), unsigned(rows.z), unsigned(rows.w)};
      const unsigned one_row = chunk % 4 == 0 ? row[0] : chunk % 4 == 1 ? row[1] : chunk % 4 == 2 ? row[2] : row[3];
      // The next tile's cache rows are asked for first, or they would queue behind this tile's keys.
      if (first + keys.stride < item.count) {
        rows = keys.cache_rows(item.queries, first + keys.stride);
      } else if (item_index + 1 < items) {
        rows = keys.cache_rows(shared->items[item_index + 1].queries, shared->items[item_index + 1].first_key);
      }
      wait_for(shared->summed[pipeline.stage], pipeline.parity ^ 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const size_t key = i < live ? row[i] : 0;
        const unsigned target = shared_address(shared->tiles[pipeline.stage]) + swizzled(own_key + i, chunk);
#pragma unroll
        for (int slab = 0; slab < LATENT_SLABS; ++slab)
          cp_async<16>(target + slab * SLAB, keys.latents + key * LATENT_BYTES + slab * ROW_BYTES + chunk * 16,
                       i < live);
        cp_async<16>(target + LATENT_SLABS * SLAB, keys.ropes + key * ROW_BYTES + chunk * 16, i < live);
      }
      if (FP8 && chunk < 4) {
        const float* scale = keys.scales + (chunk < live ? one_row : 0);
        cp_async<4>(shared_address(&shared->key_scales[pipeline.stage][own_key + chunk]), scale, chunk < live);
      }
      cp_async_mbarrier_arrive_noinc(shared->loaded[pipeline.stage]);
    }
  }
  cp_async_wait_all();
}

// ---- The scorer ----
//
// Of a [64, 64] result, lane 4g + t of warp w holds rows 16w + g and 16w + g + 8. Its element i is in the second of
// them if i / 2 is odd, and in column i / 4 * 8 + 2t + i % 2. Columns are heads, so a thread has 16 of those.

__device__ constexpr int head_of(int element) { return element / 4 * 2 + element % 2; }
__device__ constexpr int element_of(int head, int row) { return head / 2 * 4 + 2 * row + head % 2; }

// What to add to the descriptor of a first slab for the n-th 16 channels.
__device__ constexpr int step_offset(int step) { return (step / 4 * SLAB + step % 4 * 32) / 16; }

// Each warp brings 16 queries. For FP8 keys their latent part becomes float16, in the order that widening leaves a key
// in.
__device__ void load_queries(const char* q) {
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32 % 4;
  const int row = 16 * warp + lane / 8;
  const char* source = untraced(q + (row * QUERY_BYTES + lane % 8 * 16));
  const unsigned target = shared_address(shared->queries) + swizzled(row, lane % 8);
#pragma unroll
  for (int slab = 0; slab < QUERY_SLABS; ++slab) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      cp_async<16>((target ^ i % 2 * 64) + 4 * i * ROW_BYTES + slab * SLAB,
                   source + 4 * i * QUERY_BYTES + slab * ROW_BYTES);
    if (slab == 3 || slab == QUERY_SLABS - 1) cp_async_commit_group();
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half == 0) cp_async_wait_group<1>();
    else cp_async_wait_group<0>();
    if (!FP8) continue;
    __syncwarp();
    auto chunk = [&](int i, int which) -> uint4& {
      return *(uint4*)(shared->queries[4 * half + i / 2] +
                       (swizzled(16 * warp + lane % 16, lane / 16 * 2) ^ (i % 2 * 4 + which) * 16));
    };
    auto narrow = [](unsigned pair) { return cvt_satfinite_f16x2(unpack_bf16(pair, 0), unpack_bf16(pair, 1)); };
    uint4 low[8], high[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      low[i] = chunk(i, 0);
      high[i] = chunk(i, 1);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      chunk(i, 0) = {narrow(low[i].x), narrow(low[i].z), narrow(high[i].x), narrow(high[i].z)};
      chunk(i, 1) = {narrow(low[i].y), narrow(low[i].w), narrow(high[i].y), narrow(high[i].w)};
    }
  }
  fence_proxy_async();
  bar_sync<SCORER_BARRIER, 128>();
}

// The maximum or sum of each head over the warpgroup. Lane n of every warp gets those of heads 2n and 2n + 1.
template <bool SUM> __device__ float2 reduce_heads(float (&x)[16], float2 (&by_warp)[4][QUERIES / 2]) {
  const int lane = threadIdx.x % 32;
  auto join = [](float a, float b) { return SUM ? a + b : fmaxf(a, b); };
#pragma unroll
  for (int round = 0; round < 3; ++round) {  // Each round, a lane keeps half of its heads and hands over the rest.
    const int kept = 8 >> round;
    const bool upper = lane & 2 * kept;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i >= kept) break;
      const float low = x[i], high = x[kept + i];
      x[i] = join(upper ? high : low, __shfl_xor_sync(FULL_MASK, upper ? low : high, 2 * kept));
    }
  }
  by_warp[threadIdx.x / 32 % 4][lane] = {x[0], x[1]};
  bar_sync<SCORER_BARRIER, 128>();
  float2 all = by_warp[0][lane];
#pragma unroll
  for (int warp = 1; warp < 4; ++warp) all = {join(all.x, by_warp[warp][lane].x), join(all.y, by_warp[warp][lane].y)};
  return all;
}

// The value for a thread's n-th head, out of pairs laid out as `reduce_heads` returns them.
__device__ float spread(float2 pair, int head) {
  return __shfl_sync(FULL_MASK, head % 2 ? pair.y : pair.x, head / 2 * 4 + threadIdx.x % 4);
}

// A tile's BF16 keys times the queries.
__device__ void multiply_keys(unsigned tile, float (&scores)[32]) {
  const unsigned long long keys = wgmma_descriptor(tile);
  const unsigned long long queries = wgmma_descriptor(shared_address(shared->queries));
  fence_proxy_async();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
    wgmma_m64n64k16(scores, keys + step_offset(step), queries + step_offset(step), step > 0);
  wgmma_commit_group();
  wgmma_wait_group<0>();
  fence_operands(scores);
}

// The same for FP8 keys, two steps at a time. `fragment` is this lane's address for `ldmatrix`. The RoPE part's result
// is kept apart, since the keys' scales do not apply to it. `near_end` is called before the last two steps.
template <class NearEnd>
__device__ void multiply_fp8_keys(unsigned fragment, float (&scores)[32], float (&rope_scores)[32], NearEnd near_end) {
  constexpr int LATENT_STEPS = RANK / 16;
  const unsigned long long queries = wgmma_descriptor(shared_address(shared->queries));
  // 32 bytes of each of the warp's 16 keys.
  auto key_bytes = [&](int n) { return (fragment ^ n % 4 * 32) + n / 4 * SLAB; };
  unsigned codes[4];
  ldmatrix_x4(codes, key_bytes(0));
#pragma unroll
  for (int first = 0; first < STEPS; first += 2) {
    unsigned left[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (first < LATENT_STEPS) {
        cvt_f16x2_e4m3x2(codes[2 * i], left[i][0], left[i][2]);
        cvt_f16x2_e4m3x2(codes[2 * i + 1], left[i][1], left[i][3]);
      } else {
        ldmatrix_x4(left[i], key_bytes(first + i - LATENT_STEPS / 2));
      }
    }
    if (first + 2 < LATENT_STEPS) ldmatrix_x4(codes, key_bytes(first / 2 + 1));
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int step = first + i;
      if (step < LATENT_STEPS) wgmma_m64n64k16<true, false>(scores, left[i], queries + step_offset(step), step > 0);
      else wgmma_m64n64k16<false, false>(rope_scores, left[i], queries + step_offset(step), step > LATENT_STEPS);
    }
    wgmma_commit_group();
    if (first + 4 == STEPS) near_end();
    wgmma_wait_group<2>();
  }
  wgmma_wait_group<0>();
  fence_operands(scores);
  fence_operands(rope_scores);
}

// One item's online softmax, in base 2. An FP8 key's scale joins its score and so its weight, which lets float16 hold
// the weights however small the scales are. `exp_sum` takes the scale out again.
struct Softmax {
  float2 earlier_lse;  // Of this lane's pair of heads, or -inf.
  float2* running_maxima;
  float exp_sum[16] = {};
  float inverse_scales[2];  // Of this thread's two keys in the tile at hand.

  __device__ Softmax(float2 lse)
      : earlier_lse{lse.x * LOG2E, lse.y * LOG2E}, running_maxima(shared->running_maxima[threadIdx.x / 32 % 4]) {
    running_maxima[threadIdx.x % 32] = {0, 0};
  }

  // Turn a tile's dot products into scores less the running maxima, and return this thread's highest. The tile's first
  // `keys` keys are not padding.
  __device__ float subtract_maxima(float (&scores)[32], const float (&rope_scores)[32], int stage, int keys,
                                   float scale) {
    float factor[2], shift[2], highest[2] = {};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int key = threadIdx.x / 32 % 4 * 16 + 8 * row + threadIdx.x % 32 / 4;
      const float key_scale = FP8 ? fmaxf(shared->key_scales[stage][key], 1e-20f) : 1;
      factor[row] = key_scale * scale;
      shift[row] = key >= keys ? minus_infinity() : FP8 ? lg2_approx(key_scale) : 0;
      inverse_scales[row] = FP8 ? rcp_approx(key_scale) : 1;
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int row = i / 2 % 2;
      const float2 running_max = running_maxima[i / 4 * 4 + threadIdx.x % 4];
      scores[i] = scores[i] * factor[row] + (shift[row] - (i % 2 ? running_max.y : running_max.x));
      if (FP8) scores[i] += rope_scores[i] * scale;
      highest[row] = fmaxf(highest[row], scores[i]);
    }
    return fmaxf(highest[0], highest[1]);
  }

  // Raise the running maxima to cover a tile's scores, and return what that makes of the sums so far. An item's first
  // tile sets them, up or down, and the sums so far are then the earlier result.
  __device__ float2 raise_maxima(float (&scores)[32], bool is_first) {
    const int lane = threadIdx.x % 32;
    float maxima[16];
#pragma unroll
    for (int head = 0; head < 16; ++head)
      maxima[head] = fmaxf(scores[element_of(head, 0)], scores[element_of(head, 1)]);
    float2 rise = reduce_heads<false>(maxima, shared->warp_maxima);
    rise.x = fmaxf(rise.x, is_first ? earlier_lse.x - HEADROOM : 0);
    rise.y = fmaxf(rise.y, is_first ? earlier_lse.y - HEADROOM : 0);
    running_maxima[lane] = {running_maxima[lane].x + rise.x, running_maxima[lane].y + rise.y};
#pragma unroll
    for (int head = 0; head < 16; ++head) {
      const float by = spread(rise, head);
      exp_sum[head] *= ex2_approx(fminf(-by, 0));
      scores[element_of(head, 0)] -= by;
      scores[element_of(head, 1)] -= by;
    }
    const float2 before = is_first ? earlier_lse : float2{0, 0};
    return {ex2_approx(before.x - rise.x), ex2_approx(before.y - rise.y)};
  }

  // A warp writes its keys' weights over their RoPE part, which only it has read.
  __device__ void write_weights(const float (&scores)[32], unsigned fragment) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      unsigned pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = 8 * step + 2 * j;
        const float low = ex2_approx(scores[i]);
        const float high = ex2_approx(scores[i + 1]);
        exp_sum[head_of(i)] += low * inverse_scales[j % 2];
        exp_sum[head_of(i + 1)] += high * inverse_scales[j % 2];
        pairs[j] = FP8 ? cvt_satfinite_f16x2(low, high) : cvt_bf16x2(low, high);
      }
      stmatrix_x4((fragment ^ step * 32) + LATENT_SLABS * SLAB, pairs);
    }
    fence_proxy_async();
  }

  // Write each head's normalizer and natural LSE.
  __device__ void finish(float2* normalizers, float2* lse) {
    const int lane = threadIdx.x % 32;
    float2 total = reduce_heads<true>(exp_sum, shared->warp_exp_sums);
    if (threadIdx.x % 128 >= 32) return;
    const float2 running_max = running_maxima[lane];
    if (INTO)
      total = {total.x + ex2_approx(earlier_lse.x - running_max.x),
               total.y + ex2_approx(earlier_lse.y - running_max.y)};
    normalizers[lane] = {rcp_approx(total.x), rcp_approx(total.y)};
    lse[lane] = {(running_max.x + lg2_approx(total.x)) * (1 / LOG2E),
                 (running_max.y + lg2_approx(total.y)) * (1 / LOG2E)};
  }
};

__device__ void score_tiles(const char* q, float2* lse, float scale, int stride, int items) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  PipelineState pipeline;
  for (int item_index = 0; item_index < items; ++item_index) {
    const Item item = shared->items[item_index];
    float2 earlier_lse = {minus_infinity(), minus_infinity()};
    if (INTO) earlier_lse = __ldcg(lse + size_t(item.result) * 32 + lane);
    load_queries(queries_of(item, q));
    Softmax softmax(earlier_lse);

    // The consumers should use the tensor cores while this warpgroup does its softmax, not compete with its GEMM. With
    // a stage to spare, they hear of a tile only near the end of the next one's GEMM, unless that must wait for its
    // keys.
    int withheld = -1;  // The stage whose weights are ready, but not yet announced.
    auto announce = [&] {
      mbarrier_arrive(shared->scored[withheld], withheld >= 0 && lane == 0);
      withheld = -1;
    };
    for (int first = item.first_key; first < item.count; first += stride, pipeline.advance()) {
      const bool is_first = first == item.first_key;
      const bool is_last = first + stride >= item.count;
      if (STAGES > 2 && !mbarrier_test_wait(shared->loaded[pipeline.stage], pipeline.parity)) announce();
      wait_for(shared->loaded[pipeline.stage], pipeline.parity);
      __syncwarp();

      const unsigned tile = shared_address(shared->tiles[pipeline.stage]);
      const unsigned fragment = tile + swizzled(16 * warp + lane % 16, lane / 16);
      float scores[32], rope_scores[32];
      if (FP8) multiply_fp8_keys(fragment, scores, rope_scores, announce);
      else multiply_keys(tile, scores);

      const float highest = softmax.subtract_maxima(scores, rope_scores, pipeline.stage, item.count - first, scale);
      const bool raise = bar_red_or<SCORER_BARRIER, 128>(is_first || highest > RESCALE_THRESHOLD);
      if (raise) {
        const float2 correction = softmax.raise_maxima(scores, is_first);
        if (warp == 0) shared->corrections[pipeline.stage][lane] = correction;
      }
      if (warp == 0 && lane == 0) shared->rescale[pipeline.stage] = raise && (INTO || !is_first);
      softmax.write_weights(scores, fragment);
      if (is_last) softmax.finish(shared->normalizers[item_index % (STAGES + 1)], lse + size_t(item.result) * 32);

      __syncwarp();
      withheld = pipeline.stage;
      if (STAGES == 2 || is_first || is_last) announce();
    }
  }
}

// ---- The consumers ----
//
// A warp sums 64 neighbouring channels for all heads, as its 16 rows of four GEMMs. Which row is which channel is
// free to choose. A thread takes a run of 8 neighbouring channels, a pair for each GEMM, so that it loads and stores
// a whole run at once.

// Add the weights times a tile's latents to `sums`. `first_run` is this thread's run in the first of its keys.
__device__ void multiply_values(unsigned first_run, unsigned long long weights, float (&sums)[128]) {
  // Of the four keys, in a step of 16, that a thread holds: two pairs of neighbours.
  unsigned runs[4][2 * CHANNEL_BYTES];
  auto load_runs = [&](int step) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ld_shared(runs[i], (first_run ^ i % 2 * (ROW_BYTES + 16)) + (16 * step + i / 2 * 8) * ROW_BYTES);
  };
  load_runs(0);
  fence_operands(sums);
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
    unsigned left[4][4];
#pragma unroll
    for (int gemm = 0; gemm < 4; ++gemm) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {  // A register of `left` holds one channel of two neighbouring keys.
        const int word = gemm * CHANNEL_BYTES / 2;
        const unsigned even = runs[2 * pair][word];
        const unsigned odd = runs[2 * pair + 1][word];
        unsigned &first_channel = left[gemm][2 * pair];
        unsigned& second_channel = left[gemm][2 * pair + 1];
        if (FP8) {
          cvt_f16x2_e4m3x2(__byte_perm(even, odd, gemm % 2 ? 0x7362 : 0x5140), first_channel, second_channel);
        } else {
          first_channel = __byte_perm(even, odd, 0x5410);
          second_channel = __byte_perm(even, odd, 0x7632);
        }
      }
    }
    if (step + 1 < KEYS / 16) load_runs(step + 1);
    wgmma_fence();
#pragma unroll
    for (int gemm = 0; gemm < 4; ++gemm)
      wgmma_m64n64k16<FP8, true>(sums + 32 * gemm, left[gemm], weights + step * ROW_BYTES);
    wgmma_commit_group();
    wgmma_wait_group<0>();  // The other consumer has the tensor cores meanwhile.
  }
  fence_operands(sums);
}

// Where the run of a thread's n-th head lies in `out`, in vectors of 16 bytes from that of its first.
__device__ constexpr int run_of(int head) { return (head / 2 * 8 + head % 2) * (RANK / 8); }

__device__ void read_sums(float (&sums)[128], const uint4* runs) {
#pragma unroll
  for (int head = 0; head < 16; ++head) {
    const uint4 run = __ldcg(runs + run_of(head));
    const unsigned pairs[4] = {run.x, run.y, run.z, run.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i / 2 * 32 + element_of(head, i % 2)] = unpack_bf16(pairs[i / 2], i % 2);
  }
}

__device__ void rescale_sums(float (&sums)[128], const float2* corrections) {
#pragma unroll
  for (int head = 0; head < 16; ++head) {
    const float2 pair = corrections[head / 2 * 4 + threadIdx.x % 4];
    const float correction = head % 2 ? pair.y : pair.x;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& sum = sums[i / 2 * 32 + element_of(head, i % 2)];
      sum = INTO && correction == 0 ? 0 : sum * correction;  // An earlier result with no keys may hold anything.
    }
  }
}

__device__ void write_sums(const float (&sums)[128], const float2* normalizers, uint4* runs) {
#pragma unroll
  for (int head = 0; head < 16; ++head) {
    const float2 pair = normalizers[head / 2 * 4 + threadIdx.x % 4];
    const float factor = head % 2 ? pair.y : pair.x;
    auto packed = [&](int gemm) {
      return cvt_bf16x2(sums[32 * gemm + element_of(head, 0)] * factor, sums[32 * gemm + element_of(head, 1)] * factor);
    };
    runs[run_of(head)] = {packed(0), packed(1), packed(2), packed(3)};
  }
}

__device__ void sum_tiles(uint4* out, int stride, int items) {
  const int lane = threadIdx.x % 32, run = threadIdx.x / 4;
  const int byte = 8 * run * CHANNEL_BYTES;
  const unsigned first_run = byte / ROW_BYTES * SLAB + swizzled(lane % 4 * 2, byte % ROW_BYTES / 16) + byte % 16;
  PipelineState pipeline;
  for (int item_index = 0; item_index < items; ++item_index) {
    const Item& item = shared->items[item_index];
    auto runs = [&] { return untraced(out + (size_t(item.result) * QUERIES + lane % 4 * 2) * (RANK / 8) + run); };
    float sums[128] = {};
    if (INTO) read_sums(sums, runs());
    for (int keys = item.count - item.first_key; keys > 0; keys -= stride, pipeline.advance()) {
      wait_for(shared->scored[pipeline.stage], pipeline.parity);
      if (shared->rescale[pipeline.stage]) rescale_sums(sums, shared->corrections[pipeline.stage]);
      __syncwarp();
      const unsigned tile = shared_address(shared->tiles[pipeline.stage]);
      multiply_values(tile + first_run, wgmma_descriptor(tile + LATENT_SLABS * SLAB), sums);
      mbarrier_arrive(shared->summed[pipeline.stage], lane == 0);
    }
    write_sums(sums, shared->normalizers[item_index % (STAGES + 1)], runs());
  }
}

// `selection` [rows, width] lists cache rows, and `width` is a multiple of 4. `units` is rows * HEAD_GROUPS. The grid
// must be large enough for no block to get more than MAX_ITEMS of the `units * splits` items.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sparse_mla(const char* q, const char* latents, const float* scales, const char* ropes, const int* selection,
               const int* counts, uint4* out, float2* lse, float scale, int width, int units, int splits) {
  const int lane = threadIdx.x % 32;
  const int warpgroup = __shfl_sync(FULL_MASK, threadIdx.x / 128, 0);
  const Keys keys = {latents, ropes, scales, selection, width, splits * KEYS};
  if (threadIdx.x < STAGES) {
    mbarrier_init(shared->loaded[threadIdx.x], 128);
    mbarrier_init(shared->scored[threadIdx.x], 4);
    mbarrier_init(shared->summed[threadIdx.x], 8);
  }
  // Lane n of every warp looks at the block's n-th item.
  const int index = blockIdx.x + lane * gridDim.x;
  const int unit = index % units;
  const int split = index / units;
  const int row = unit / HEAD_GROUPS;
  Item item = {unit, split * KEYS, 0, (row * splits + split) * HEAD_GROUPS + unit % HEAD_GROUPS};
  const int first_unit = __shfl_sync(FULL_MASK, unit, 0);
  const int first_key = __shfl_sync(FULL_MASK, item.first_key, 0);

  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (split < splits) item.count = __ldcg(counts + row);
  int4 first_rows = {};
  if (warpgroup == 3) first_rows = keys.cache_rows(first_unit, first_key);  // Without waiting to hear of the count.
  const bool has_keys = item.first_key < item.count;
  const unsigned busy = __ballot_sync(FULL_MASK, has_keys);
  if (!INTO && split < splits && !has_keys) {  // Each of the 16 warps writes the LSEs of four heads.
    const float none = minus_infinity();
    ((float4*)lse)[size_t(item.result) * 16 + threadIdx.x / 32] = {none, none, none, none};
  }
  if (!busy) return;
  if (threadIdx.x < 32 && has_keys) shared->items[__popc(busy & (1u << lane) - 1)] = item;
  __syncthreads();

  const int items = __popc(busy);
  if (warpgroup == 3) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (busy % 2 == 0) first_rows = keys.cache_rows(shared->items[0].queries, shared->items[0].first_key);
    load_tiles(keys, q, items, first_rows);
  } else if (warpgroup == 2) {
    if constexpr (SCORER_REGISTERS < 128) setmaxnreg_dec<SCORER_REGISTERS>();
    else setmaxnreg_inc<SCORER_REGISTERS>();
    score_tiles(q, lse, scale * LOG2E, keys.stride, items);
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    sum_tiles(out, keys.stride, items);
  }
}
