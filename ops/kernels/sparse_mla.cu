// Sparse MLA for 64 heads at a time, at the published widths. With so many heads it is bound by the tensor cores.
//
// A work item is 64 heads of one row over every n-th tile of its selected keys. A block stays on its multiprocessor and
// takes item after item, and tiles pass through four warpgroups:
//
//   the loader     gathers a tile of 64 keys into a stage of shared memory, as they are cached
//   the scorer     multiplies it by the queries, and leaves the softmax's weights in place of its rotated part
//   two summers    multiply its latents by the weights, each for half of the channels
//
// Both GEMMs are transposed: keys and values are the left operand, which `wgmma` takes from registers. FP8 is widened to
// float16 on the way there, so a wide copy of the tile never takes room or bandwidth in shared memory.
//
// The host defines HEADS, FP8, STAGES and INTO. With INTO, `out` and `lse` hold attention over other keys, and the
// softmax carries on from there.
//
// Before it waits, it reads nothing.

#include "ptx.cu"

constexpr int RANK = 512, ROPE = 64, QUERIES = 64, KEYS = 64;
constexpr int LINE = 128, SLAB = 64 * LINE;                         // A slab holds 128 bytes of each of 64 vectors.
constexpr int LATENT_BYTES = RANK * (FP8 ? 1 : 2), LATENT_SLABS = LATENT_BYTES / LINE;
constexpr int QUERY_BYTES = (RANK + ROPE) * 2, QUERY_SLABS = QUERY_BYTES / LINE;
constexpr int HEAD_GROUPS = HEADS / QUERIES, MAX_ITEMS = 32;
constexpr int SCORER_BARRIER = 1;
constexpr float LOG2E = 1.44269504f;
// The running maximum is raised only when a score passes it by this much, in base 2. Float16 holds 2 ** 15.
constexpr float SLACK = 15;
// It starts at most this far below an earlier result's LSE, so that float32 holds that result's weight.
constexpr float HEADROOM = 60;

struct alignas(16) Item {
  int queries;    // Which 64 queries of `q`.
  int first_key;  // Where its first tile starts in the row's selection.
  int count;      // The keys that the row selects.
  int result;     // Which 64 vectors of `out`.
};

struct Shared {
  char queries[QUERY_SLABS][SLAB];
  char tiles[STAGES][LATENT_SLABS + 1][SLAB];  // The last slab has the rotated part, and later the weights.
  float key_scales[STAGES][KEYS];
  float2 decays[STAGES][QUERIES / 2];          // What to multiply the sums by before this tile, if `rescale`.
  float2 normalizers[STAGES + 1][QUERIES / 2];  // By item. The scorer is at most STAGES items ahead of the summers.
  float2 warp_maxima[4][QUERIES / 2], warp_masses[4][QUERIES / 2];
  float2 tops[4][QUERIES / 2];  // Each warp's copy of the running maxima.
  Item items[MAX_ITEMS];
  Mbarrier loaded[STAGES], scored[STAGES], summed[STAGES];
  int rescale[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == 512 && HEADS % QUERIES == 0);
extern __shared__ __align__(1024) Shared shared[];

// Each warpgroup's place in the ring of stages.
struct Ring {
  int stage = 0, parity = 0;
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

__device__ void await(Mbarrier& barrier, int parity) {
  while (!mbarrier_try_wait(barrier, parity)) {}
}
__device__ float minus_infinity() { return __int_as_float(0xff800000); }

// Hides where a value came from, so that the compiler does not keep a register for each offset that is added to it.
template <class T> __device__ T* untraced(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}
// ---- The loader ----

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
  const int own = threadIdx.x % 128 / 8 * 4, chunk = threadIdx.x % 8;
  Ring ring;
  for (int number = 0; number < items; ++number) {
    const Item item = shared->items[number];
    if (number > 0 && threadIdx.x % 128 == 0) cp_async_bulk_prefetch_l2(q + size_t(item.queries) * QUERIES * QUERY_BYTES, QUERIES * QUERY_BYTES);
    for (int first = item.first_key; first < item.count; first += keys.stride, ring.advance()) {
      const int live = item.count - first - own;
      const unsigned row[4] = {unsigned(rows.x), unsigned(rows.y), unsigned(rows.z), unsigned(rows.w)};
      const unsigned one_row = chunk % 4 == 0 ? row[0] : chunk % 4 == 1 ? row[1] : chunk % 4 == 2 ? row[2] : row[3];
      if (first + keys.stride < item.count) {
        rows = keys.cache_rows(item.queries, first + keys.stride);
      } else if (number + 1 < items) {
        rows = keys.cache_rows(shared->items[number + 1].queries, shared->items[number + 1].first_key);
      }
      await(shared->summed[ring.stage], ring.parity ^ 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const size_t key = i < live ? row[i] : 0;
        const unsigned target = shared_address(shared->tiles[ring.stage]) + swizzled(own + i, chunk);
#pragma unroll
        for (int slab = 0; slab < LATENT_SLABS; ++slab)
          cp_async<16>(target + slab * SLAB, keys.latents + key * LATENT_BYTES + slab * LINE + chunk * 16, i < live);
        cp_async<16>(target + LATENT_SLABS * SLAB, keys.ropes + key * LINE + chunk * 16, i < live);
      }
      if (FP8 && chunk < 4)
        cp_async<4>(shared_address(&shared->key_scales[ring.stage][own + chunk]), keys.scales + (chunk < live ? one_row : 0), chunk < live);
      cp_async_mbarrier_arrive_noinc(shared->loaded[ring.stage]);
    }
  }
  cp_async_commit_group();
  cp_async_wait_group<0>();
}

// ---- The scorer ----
//
// Of a [64, 64] product, lane 4g + t of warp w holds lines 16w + g and 16w + g + 8. Its element i is in the second of
// them if i / 2 is odd, and in column i / 4 * 8 + 2t + i % 2. Columns are heads, so a thread has 16 of those.

__device__ constexpr int head_of(int element) { return element / 4 * 2 + element % 2; }

// Each warp brings 16 queries. For FP8 keys their latent part becomes float16, in the order that widening leaves a key in.
__device__ void load_queries(const char* q) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, line = 16 * warp + lane / 8;
  const char* source = untraced(q + (line * QUERY_BYTES + lane % 8 * 16));
  const unsigned target = shared_address(shared->queries) + swizzled(line, lane % 8);
#pragma unroll
  for (int slab = 0; slab < QUERY_SLABS; ++slab) {
#pragma unroll
    for (int i = 0; i < 4; ++i) cp_async<16>((target ^ i % 2 * 64) + 4 * i * LINE + slab * SLAB, source + 4 * i * QUERY_BYTES + slab * LINE);
    if (slab == 3 || slab == QUERY_SLABS - 1) cp_async_commit_group();
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half == 0) cp_async_wait_group<1>();
    else cp_async_wait_group<0>();
    if (!FP8) continue;
    __syncwarp();
    auto chunk = [&](int i, int which) -> uint4& {
      return *(uint4*)(shared->queries[4 * half + i / 2] + (swizzled(16 * warp + lane % 16, lane / 16 * 2) ^ (i % 2 * 4 + which) * 16));
    };
    auto narrow = [](unsigned pair) { return cvt_satfinite_f16x2(half_of(pair, 0), half_of(pair, 1)); };
    uint4 low[8], high[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) low[i] = chunk(i, 0), high[i] = chunk(i, 1);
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
      x[i] = join(upper ? high : low, __shfl_xor_sync(WARP, upper ? low : high, 2 * kept));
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
__device__ float spread(float2 pair, int head) { return __shfl_sync(WARP, head % 2 ? pair.y : pair.x, head / 2 * 4 + threadIdx.x % 4); }

// A tile's keys times the queries. With FP8, the rotated part's product is kept apart, since the keys' scales skip it.
// `midway` is called once, between two of the instructions.
template <class Midway> __device__ void multiply_keys(unsigned lines, float (&scores)[32], float (&rope_scores)[32], Midway midway) {
  constexpr int STEPS = (RANK + ROPE) / 16, GROUPS = STEPS / SCORE_GROUP;
  const unsigned long long queries = wgmma_descriptor(shared_address(shared->queries));
  auto piece = [&](int n) { return (lines ^ n % 4 * 32) + n / 4 * SLAB; };  // 32 bytes of each of the warp's 16 keys.
  auto is_fp8 = [](int group) { return FP8 && group * SCORE_GROUP < RANK / 16; };
  unsigned codes[SCORE_GROUP / 2][4];
  auto load_codes = [&](int group) {
#pragma unroll
    for (int i = 0; i < SCORE_GROUP / 2; ++i)
      if (is_fp8(group)) ldmatrix_x4(codes[i], piece(group * SCORE_GROUP / 2 + i));
  };
  if (SCORE_AHEAD) load_codes(0);
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    unsigned left[SCORE_GROUP][4];
    if (!SCORE_AHEAD) load_codes(group);
#pragma unroll
    for (int i = 0; i < SCORE_GROUP; ++i) {
      if (is_fp8(group)) {
        cvt_f16x2_e4m3x2(codes[i / 2][i % 2 * 2], left[i][0], left[i][2]);
        cvt_f16x2_e4m3x2(codes[i / 2][i % 2 * 2 + 1], left[i][1], left[i][3]);
      } else {
        ldmatrix_x4(left[i], piece(group * SCORE_GROUP + i - (FP8 ? RANK / 32 : 0)));
      }
    }
    if (SCORE_AHEAD) load_codes(group + 1);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < SCORE_GROUP; ++i) {
      const int step = group * SCORE_GROUP + i;
      const unsigned long long right = queries + (step / 4 * SLAB + step % 4 * 32) / 16;
      if (is_fp8(group)) wgmma_m64n64k16<true, false>(scores, left[i], right, step > 0);
      else if (FP8) wgmma_m64n64k16<false, false>(rope_scores, left[i], right, step > RANK / 16);
      else wgmma_m64n64k16<false, false>(scores, left[i], right, step > 0);
    }
    wgmma_commit_group();
    if ((group + 1) * SCORE_GROUP == GATE) midway();
    wgmma_wait_group<SCORE_PENDING>();
  }
  wgmma_wait_group<0>();
  fence_operands(scores);
  if (FP8) fence_operands(rope_scores);
}

__device__ void score_tiles(const char* q, float2* lse, float scale, int stride, int items) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  Ring ring;
  for (int number = 0; number < items; ++number) {
    const Item item = shared->items[number];
    float2 earlier_lse = {minus_infinity(), minus_infinity()};
    if (INTO) earlier_lse = __ldcg(lse + size_t(item.result) * 32 + lane);
    load_queries(q + size_t(item.queries) * QUERIES * QUERY_BYTES);
    earlier_lse = {earlier_lse.x * LOG2E, earlier_lse.y * LOG2E};

    float mass[16] = {};
    float2* const tops = shared->tops[warp];
    tops[lane] = {0, 0};
    int withheld = -1;     // The stage whose weights are ready, but not yet announced.
    for (int first = item.first_key; first < item.count; first += stride, ring.advance()) {
      const bool is_first = first == item.first_key, is_last = first + stride >= item.count;
      // The summers should use the tensor cores while this warpgroup does its softmax, not compete with its GEMM. So
      // they hear of a tile only near the end of the next one's GEMM, unless that has to wait for its keys.
      auto announce = [&] { mbarrier_arrive(shared->scored[withheld], withheld >= 0 && lane == 0); };
      if (GATE && !mbarrier_test_wait(shared->loaded[ring.stage], ring.parity)) announce(), withheld = -1;
      await(shared->loaded[ring.stage], ring.parity);
      __syncwarp();
      const unsigned lines = shared_address(shared->tiles[ring.stage]) + swizzled(16 * warp + lane % 16, lane / 16);
      float scores[32], rope_scores[32];
      multiply_keys(lines, scores, rope_scores, announce);

      // An FP8 key's scale joins its score, so that float16 can hold the weights however small the scales are.
      float factor[2], shift[2], inverse[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int key = 16 * warp + 8 * i + lane / 4;
        const float key_scale = FP8 ? fmaxf(shared->key_scales[ring.stage][key], 1e-20f) : 1;
        factor[i] = key_scale * scale;
        shift[i] = first + key >= item.count ? minus_infinity() : FP8 ? lg2_approx(key_scale) : 0;
        inverse[i] = FP8 ? rcp_approx(key_scale) : 1;
      }
      float highest[2] = {};
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int line = i / 2 % 2;
        const float2 top = tops[i / 4 * 4 + lane % 4];
        scores[i] = scores[i] * factor[line] + (shift[line] - (i % 2 ? top.y : top.x));
        if (FP8) scores[i] += rope_scores[i] * scale;
        highest[line] = fmaxf(highest[line], scores[i]);
      }

      const bool raise = bar_red_or<SCORER_BARRIER, 128>(is_first || fmaxf(highest[0], highest[1]) > SLACK);
      if (raise) {
        float maxima[16];
#pragma unroll
        for (int head = 0; head < 16; ++head) maxima[head] = fmaxf(scores[head / 2 * 4 + head % 2], scores[head / 2 * 4 + head % 2 + 2]);
        float2 rise = reduce_heads<false>(maxima, shared->warp_maxima);
        rise.x = fmaxf(rise.x, is_first ? earlier_lse.x - HEADROOM : 0);
        rise.y = fmaxf(rise.y, is_first ? earlier_lse.y - HEADROOM : 0);
        tops[lane] = {tops[lane].x + rise.x, tops[lane].y + rise.y};
        const float2 decay = {ex2_approx((is_first ? earlier_lse.x : 0) - rise.x), ex2_approx((is_first ? earlier_lse.y : 0) - rise.y)};
        if (warp == 0) shared->decays[ring.stage][lane] = decay;
#pragma unroll
        for (int head = 0; head < 16; ++head) {
          const float by = spread(rise, head);
          mass[head] *= ex2_approx(fminf(-by, 0));
          scores[head / 2 * 4 + head % 2] -= by;
          scores[head / 2 * 4 + head % 2 + 2] -= by;
        }
      }
      if (warp == 0 && lane == 0) shared->rescale[ring.stage] = raise && (INTO || !is_first);

      // A warp writes its keys' weights over the lines that it alone has read.
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) {
        unsigned pairs[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int i = 8 * piece + 2 * j;
          const float low = ex2_approx(scores[i]), high = ex2_approx(scores[i + 1]);
          mass[head_of(i)] += low * inverse[j % 2];
          mass[head_of(i + 1)] += high * inverse[j % 2];
          pairs[j] = FP8 ? cvt_satfinite_f16x2(low, high) : cvt_bf16x2(low, high);
        }
        stmatrix_x4((lines ^ piece * 32) + LATENT_SLABS * SLAB, pairs);
      }
      fence_proxy_async();

      if (is_last) {
        float2 total = reduce_heads<true>(mass, shared->warp_masses);
        const float2 pair_top = tops[lane];
        if (INTO) total = {total.x + ex2_approx(earlier_lse.x - pair_top.x), total.y + ex2_approx(earlier_lse.y - pair_top.y)};
        if (warp == 0) {
          shared->normalizers[number % (STAGES + 1)][lane] = {rcp_approx(total.x), rcp_approx(total.y)};
          lse[size_t(item.result) * 32 + lane] = {(pair_top.x + lg2_approx(total.x)) * (1 / LOG2E), (pair_top.y + lg2_approx(total.y)) * (1 / LOG2E)};
        }
      }
      __syncwarp();
      withheld = ring.stage;
      if (!GATE || is_last || is_first) announce(), withheld = -1;
    }
  }
}

// ---- The summers ----
//
// A warp sums 64 neighbouring channels for all heads, as its 16 lines of four products. Which line is which channel is
// free to choose. A thread takes runs of channels that are 8 bytes long in the cache, so that it loads and stores whole runs.

constexpr int ELEMENT = FP8 ? 1 : 2;

// Add the weights times a tile's latents to `sums`. `lines` is where this thread's first run starts in its first key.
__device__ void multiply_values(unsigned lines, unsigned long long weights, float (&sums)[128]) {
  uint2 runs[4];  // Of the four keys, in a step of 16, that a thread holds.
  auto load_runs = [&](int step, int run) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned at = (lines ^ (i % 2 * (LINE + 16) + (RUN == 4 ? run * 32 * ELEMENT : 0))) + (16 * step + i / 2 * 8) * LINE;
      if (RUN * ELEMENT == 8) runs[i] = ld_shared_v2(at);
      else asm volatile("ld.shared.b32 %0, [%1];" : "=r"(runs[i].x) : "r"(at) : "memory");
    }
  };
  if (SUM_AHEAD) load_runs(0, 0);
  fence_operands(sums);
#pragma unroll
  for (int first = 0; first < 16; first += SUM_GROUP) {
    unsigned left[SUM_GROUP][4];
#pragma unroll
    for (int i = 0; i < SUM_GROUP; ++i) {
      const int product = (first + i) % 4, next = first + i + 1;
      if (!SUM_AHEAD && product % (RUN / 2) == 0) load_runs((first + i) / 4, product / 2);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const bool second_word = FP8 ? product / 2 && RUN == 8 : product % 2;
        const unsigned even = second_word ? runs[2 * pair].y : runs[2 * pair].x;
        const unsigned odd = second_word ? runs[2 * pair + 1].y : runs[2 * pair + 1].x;
        if (FP8) {
          cvt_f16x2_e4m3x2(__byte_perm(even, odd, product % 2 ? 0x7362 : 0x5140), left[i][2 * pair], left[i][2 * pair + 1]);
        } else {
          left[i][2 * pair] = __byte_perm(even, odd, 0x5410);
          left[i][2 * pair + 1] = __byte_perm(even, odd, 0x7632);
        }
      }
      if (SUM_AHEAD && next % (RUN / 2) == 0 && next < 16) load_runs(next / 4, next % 4 / 2);
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < SUM_GROUP; ++i) wgmma_m64n64k16<FP8, true>(sums + (first + i) % 4 * 32, left[i], weights + (first + i) / 4 * LINE);
    wgmma_commit_group();
    wgmma_wait_group<SUM_PENDING>();
  }
  wgmma_wait_group<0>();
  fence_operands(sums);
}

__device__ void sum_tiles(unsigned short* out, int stride, int items) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_byte = (64 * warp + lane / 4 * RUN) * ELEMENT;
  const unsigned offset = first_byte / LINE * SLAB + swizzled(lane % 4 * 2, first_byte % LINE / 16) + first_byte % 16;
  Ring ring;
  for (int number = 0; number < items; ++number) {
    // A thread's n-th head in `out`, at its first run. Its second, if any, is 32 channels on.
    auto first_run = [&] { return untraced(out + size_t(shared->items[number].result) * QUERIES * RANK + (lane % 4 * 2 * RANK + 64 * warp + lane / 4 * RUN)); };
    float sums[128] = {};
    if (INTO) {
      const unsigned short* const first = first_run();
      auto vector = [&](int head) { return first + (head / 2 * 8 + head % 2) * RANK; };
#pragma unroll
      for (int head = 0; head < 16; ++head) {
        Four words;
        if (RUN == 8) *(uint4*)&words = __ldcg((const uint4*)vector(head));
        else *(uint2*)words.at = __ldcg((const uint2*)vector(head)), *(uint2*)(words.at + 2) = __ldcg((const uint2*)(vector(head) + 32));
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i / 2 * 32 + head / 2 * 4 + head % 2 + i % 2 * 2] = half_of(words.at[i / 2], i % 2);
      }
    }
    for (int left = shared->items[number].count - shared->items[number].first_key; left > 0; left -= stride, ring.advance()) {
      await(shared->scored[ring.stage], ring.parity);
      if (shared->rescale[ring.stage]) {
#pragma unroll
        for (int pair = 0; pair < 8; ++pair) {
          const float2 decays = shared->decays[ring.stage][4 * pair + lane % 4];
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            float& sum = sums[i / 4 * 32 + 4 * pair + i % 4];
            const float decay = i % 2 ? decays.y : decays.x;
            sum = INTO && decay == 0 ? 0 : sum * decay;  // An earlier result with no keys may hold anything.
          }
        }
      }
      __syncwarp();
      const unsigned tile = shared_address(shared->tiles[ring.stage]);
      multiply_values(tile + offset, wgmma_descriptor(tile + LATENT_SLABS * SLAB), sums);
      mbarrier_arrive(shared->summed[ring.stage], lane == 0);
    }
    unsigned short* const first_vector = first_run();
#pragma unroll
    for (int head = 0; head < 16; ++head) {
      const float2 pair = shared->normalizers[number % (STAGES + 1)][head / 2 * 4 + lane % 4];
      const float factor = head % 2 ? pair.y : pair.x, *own = sums + head / 2 * 4 + head % 2;
      unsigned words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = cvt_bf16x2(own[32 * i] * factor, own[32 * i + 2] * factor);
      unsigned short* target = first_vector + (head / 2 * 8 + head % 2) * RANK;
      if (RUN == 8) *(uint4*)target = {words[0], words[1], words[2], words[3]};
      else *(uint2*)target = {words[0], words[1]}, *(uint2*)(target + 32) = {words[2], words[3]};
    }
  }
}

// `selection` [rows, width] lists cache rows, and `width` is a multiple of 4. `units` is rows * HEAD_GROUPS. The grid
// must be large enough for no block to get more than MAX_ITEMS of the `units * splits` items.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
sparse_mla(const char* q, const char* latents, const float* scales, const char* ropes, const int* selection, const int* counts,
           unsigned short* out, float2* lse, float scale, int width, int units, int splits) {
  const int lane = threadIdx.x % 32, warpgroup = __shfl_sync(WARP, threadIdx.x / 128, 0);
  const Keys keys = {latents, ropes, scales, selection, width, splits * KEYS};
  if (threadIdx.x < STAGES) {
    mbarrier_init(shared->loaded[threadIdx.x], 128);
    mbarrier_init(shared->scored[threadIdx.x], 4);
    mbarrier_init(shared->summed[threadIdx.x], 8);
  }
  // Lane n of every warp looks at the block's n-th item.
  const int index = blockIdx.x + lane * gridDim.x, unit = index % units, split = index / units;
  const int row = unit / HEAD_GROUPS;
  Item item = {unit, split * KEYS, 0, (row * splits + split) * HEAD_GROUPS + unit % HEAD_GROUPS};
  const int first_unit = __shfl_sync(WARP, unit, 0), first_key = __shfl_sync(WARP, item.first_key, 0);

  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (split < splits) item.count = __ldcg(counts + row);
  int4 first_rows = {};
  if (warpgroup == 3) first_rows = keys.cache_rows(first_unit, first_key);
  const bool has_keys = item.first_key < item.count;
  const unsigned busy = __ballot_sync(WARP, has_keys);
  if (!INTO && split < splits && !has_keys && warpgroup < 2) {
    ((float4*)lse)[size_t(item.result) * 16 + threadIdx.x / 32 * 2] = {minus_infinity(), minus_infinity(), minus_infinity(), minus_infinity()};
    ((float4*)lse)[size_t(item.result) * 16 + threadIdx.x / 32 * 2 + 1] = {minus_infinity(), minus_infinity(), minus_infinity(), minus_infinity()};
  }
  if (!busy) return;
  if (threadIdx.x < 32 && has_keys) shared->items[__popc(busy & (1u << lane) - 1)] = item;
  __syncthreads();

  const int items = __popc(busy);
  if (warpgroup == 3) {
    setmaxnreg_dec<LOADER_REGISTERS>();
    if (busy % 2 == 0) first_rows = keys.cache_rows(shared->items[0].queries, shared->items[0].first_key);
    load_tiles(keys, q, items, first_rows);
  } else if (warpgroup == 2) {
    setmaxnreg_inc<SCORER_REGISTERS>();
    score_tiles(q, lse, scale * LOG2E, keys.stride, items);
  } else {
    setmaxnreg_inc<SUMMER_REGISTERS>();
    sum_tiles(out, keys.stride, items);
  }
}
