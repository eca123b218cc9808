// Attention for few queries, which is bound by reading keys: sparse MLA, and dense MLA and GQA in decode.
// It is CUDA C++ because Triton would pass a widened FP8 tile through shared memory again for each GEMM.
//
// A block takes QUERIES of the queries that one group of rows has for one KV head, and every n-th tile of 64 keys.
// Keys lie along the wide side of both GEMMs, so 8 queries need no padding. A tile stays in shared memory as it is
// cached and is widened in registers. The four warps divide its keys for the scores, and its channels for the sums.
//
// The host defines SPARSE, FP8, LATENT, DIM, ROPE, KV_HEADS, SHARING, QUERIES, STAGES, RESIDENT (blocks on a
// multiprocessor) and PREFETCH (tiles sent to L2 ahead of the wait). With LATENT the keys are MLA's latents, which are
// also the values, and `seconds` holds their ROPE rotated channels, if any. Without, `seconds` holds the values.
// With INTO, `out` and `lse` hold attention over other keys, and this is merged into them.
//
// Before it waits, it reads the batch and a selection. The selection may be stale then, so it serves only to prefetch.

#include "ptx.cu"

#define WIDE (QUERIES > 16)  // Then `wgmma` beats `mma.sync`.

typedef unsigned Word;
constexpr int KEYS = 64, ROW_BYTES = 128, SLAB = KEYS * ROW_BYTES, QUERY_SLAB = QUERIES * ROW_BYTES, HEADS = KV_HEADS * SHARING;
constexpr int FIRST = DIM * (FP8 ? 1 : 2), SECOND = LATENT ? 2 * ROPE : FIRST;  // The bytes of a key's two vectors.
constexpr int FRAGMENT = QUERIES / 2, COLUMNS = QUERIES / 4;  // A thread's share of a GEMM, and of the queries.
constexpr bool KEEP_QUERIES = QUERIES == 8 && RESIDENT <= 2;      // Registers have room for the queries.
constexpr float NO_SCORE = -1e30f, SLACK = 8, LOG2E = 1.44269504f;

// Matrices are cut into slabs whose rows are 128 bytes long, swizzled as `wgmma` wants them.
struct Shared {
  char tiles[STAGES][(FIRST + SECOND) * KEYS], queries[(DIM + ROPE) / 64][QUERY_SLAB], weights[QUERY_SLAB];
  float scales[STAGES][2][KEYS], partial[QUERIES][4];
  int4 indices[STAGES][KEYS / 4];        // Where the keys are that each stage takes next.
  int seen[QUERIES], results[QUERIES];  // How many keys each query sees, and which vector of `out` is its own.
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(1024) Shared shared[];

__device__ int column(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
__device__ int column_of(int element) { return element / 4 * 2 + element % 2; }

// Weights and queries meet FP8 keys in float16, and other keys in bfloat16.
template <bool HALF> __device__ Word pack(float low, float high) { return HALF ? cvt_satfinite_f16x2(low, high) : cvt_bf16x2(low, high); }

// A GEMM's right side, which is one slab: four steps of 16 along the inner dimension.
struct Right {
  Word at, fragments[WIDE ? 1 : QUERIES / 8][8];
  Right() = default;
  __device__ Right(const char* slab) : at(shared_address(slab)) {
    if (WIDE) return;
#pragma unroll
    for (int i = 0; i < QUERIES / 4; ++i)
      ldmatrix_x4(fragments[i / 2] + i % 2 * 4, at + swizzled(i / 2 * 8 + threadIdx.x % 8, i % 2 * 4 + threadIdx.x / 8 % 4));
  }
};

#define TEXT(x) #x
#define NUMBER(x) TEXT(x)
#define SUMS_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_48 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_64 SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FOUR(i) "+f"(*e[i]), "+f"(*e[i + 1]), "+f"(*e[i + 2]), "+f"(*e[i + 3])
#define WGMMA(type) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" NUMBER(QUERIES) "k16.f32." type "." type " {" SUMS "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;" \
               : FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24), FOUR(28) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor) : "memory")
#define MMA(type) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : FOUR(4 * j) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Add to `sums` the GEMM of a warp's 16 x 64 left side with `right`. If WIDE, it is done only after `await_gemms`.
template <bool HALF> __device__ void multiply(float* sums, Word (*left)[4], const Right& right) {
  float unused[32], *e[32];
#pragma unroll
  for (int i = 0; i < 32; ++i) e[i] = i < FRAGMENT ? sums + i : unused + i;
  if (WIDE) wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const Word* a = left[step];
#if WIDE
#define JOIN(a, b) a##b
#define NAMED(n) JOIN(SUMS_, n)
#define SUMS NAMED(QUERIES)
    unsigned long long descriptor = 1ull << 62 | 64ull << 32 | 1 << 16 | (right.at / 16 % (1 << 14) + 2 * step);
    if (HALF) WGMMA("f16");
    else WGMMA("bf16");
#else
#pragma unroll
    for (int j = 0; j < QUERIES / 8; ++j) {
      const Word* b = right.fragments[j] + 2 * step;
      if (HALF) MMA("f16");
      else MMA("bf16");
    }
#endif
  }
  if (WIDE) wgmma_commit_group();
}

// `mma.sync` is done when it returns, so only `wgmma` needs these.
template <int PENDING = 0> __device__ void await_gemms() {
  if (WIDE) wgmma_wait_group<PENDING>();
}
template <int N> __device__ void fence_sums(float (&sums)[N][FRAGMENT]) {
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (WIDE) fence_operands(sums[i]);
}

// Each column's maximum or sum over the whole block.
template <bool SUM> __device__ void reduce(float (&x)[COLUMNS]) {
  auto join = [](float a, float b) { return SUM ? a + b : fmaxf(a, b); };
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) {
    for (int lanes = 4; lanes < 32; lanes *= 2) x[i] = join(x[i], __shfl_xor_sync(WARP, x[i], lanes));
    if (threadIdx.x % 32 < 4) shared->partial[column(i)][threadIdx.x / 32] = x[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) {
    float4 all = *(float4*)shared->partial[column(i)];
    x[i] = join(join(all.x, all.y), join(all.z, all.w));
  }
}

// `table` [slots, width] lists pages. If SPARSE, groups are single rows, and it lists each row's cache rows.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
attend(const unsigned short* q, const char* firsts, const float* first_scales, const char* seconds,
       const float* second_scales, const int* table, const int* slots, const int* visible, unsigned short* out,
       float* lse, float scale, int group, int width, int size, int units) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (SPARSE) group = 1;
  const int unit = blockIdx.x % units, split = blockIdx.x / units, splits = gridDim.x / units;
  const int kv_head = unit % KV_HEADS, parts = (group * SHARING + QUERIES - 1) / QUERIES;
  const int number = unit / KV_HEADS / parts, skipped = unit / KV_HEADS % parts * QUERIES;
  const int queries = min(QUERIES, group * SHARING - skipped), stride = splits * KEYS, own = 16 * warp + lane / 8 * 4;
  auto row_of = [&](int query) { return SPARSE ? number : number * group + (skipped + min(query, queries - 1)) / SHARING; };
  auto head_of = [&](int query) { return kv_head * SHARING + (skipped + query) % SHARING; };
  table += (SPARSE ? number : __ldcg(slots + number)) * (long long)width;

  // Eight threads move the same four keys of the tile that starts at key `first`.
  auto listed = [&](Word first) { return table + (SPARSE ? min(first + own, width - 4) : min(first / KEYS, width - 1)); };
  auto vector = [&](int4 at, int i) -> Word {
    return SPARSE ? (i == 0 ? at.x : i == 1 ? at.y : i == 2 ? at.z : at.w) : (at.x * KEYS + own + i) * KV_HEADS + kv_head;
  };
  int count, common;  // The keys that some row sees, and that every row does.
  int4 ahead[STAGES];
  auto read_indices = [&] {
#pragma unroll
    for (int i = 0; i < STAGES; ++i) {
      const int* at = listed(split * KEYS + i * stride);
      ahead[i] = SPARSE ? __ldcg((const int4*)at) : make_int4(__ldcg(at), 0, 0, 0);
    }
    count = common = __ldcg(visible + row_of(lane));
    if (SPARSE) return;
    int later = __ldcg(visible + row_of(32 + lane));
    if (warp == 0 && lane < QUERIES) shared->seen[lane] = count;
    if (warp == 0 && 32 + lane < QUERIES) shared->seen[32 + lane] = later;
    count = __reduce_max_sync(WARP, max(count, later)), common = __reduce_min_sync(WARP, min(common, later));
  };
  auto fetch = [&](int stage, int4 at, int first) {
    if (first < count) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bool live = first + own + i < count;
        size_t key = live ? vector(at, i) : 0;
        Word target = shared_address(shared->tiles[stage]) + swizzled(own + i, lane % 8);
#pragma unroll
        for (int byte = 0; byte < FIRST + SECOND; byte += ROW_BYTES) {
          const char* source = byte < FIRST ? firsts + key * FIRST + byte : seconds + key * SECOND + (byte - FIRST);
          cp_async<16>(target + byte * KEYS, source + lane % 8 * 16, live);
        }
      }
      int i = lane % 4, second = lane / 4 % 2;
      bool live = first + own + i < count;
      if (FP8 && !(LATENT && second))
        cp_async<4>(shared_address(&shared->scales[stage][second][own + i]), (second ? second_scales : first_scales) + (live ? vector(at, i) : 0), live);
      // The next keys' indices come the same way. A plain load would queue behind the copies, and drain them.
      if (lane % 8 == 0) cp_async_ca<SPARSE ? 16 : 4>(shared_address(&shared->indices[stage][own / 4]), listed(first + STAGES * stride));
    }
    cp_async_commit_group();
  };

  // The batch is older than the queries' predecessor, so it can be read ahead of the wait. Most layers reuse an earlier
  // layer's selection too. Where that is still being written, only the prefetch is wasted.
  read_indices();
  if (int query = threadIdx.x; query < QUERIES)
    shared->results[query] = query < queries ? (row_of(query) * splits + split) * HEADS + head_of(query) : -1;
  Word expected[PREFETCH + 1];
#pragma unroll
  for (int i = 0; i < PREFETCH; ++i) {
    int at = __ldcg(listed(split * KEYS + i * stride) + (SPARSE ? lane % 4 : 0));
    expected[i] = vector({at, at, at, at}, lane % 4);
  }
#pragma unroll
  for (int i = 0; i < PREFETCH; ++i) {
    int first = split * KEYS + i * stride, second = lane / 4 % 2;
    size_t key = expected[i];
    if (first + own + lane % 4 >= count || key >= size) continue;
    if (FP8 && !second) prefetch_l2(first_scales + key);
    if (SECOND || !second)
      cp_async_bulk_prefetch_l2(second ? seconds + key * SECOND : firsts + key * FIRST, second ? SECOND : FIRST);
  }
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();  // Any sooner, and later kernels crowd ours onto few multiprocessors.
  if (SPARSE) read_indices();
  if (INTO && split * KEYS >= count) return;

  constexpr int STEPS = (DIM + ROPE) / 16, ROUNDS = (QUERIES * STEPS + THREADS - 1) / THREADS;
  uint4 raw[ROUNDS][2];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    int query = (round * THREADS + threadIdx.x) / STEPS, step = (round * THREADS + threadIdx.x) % STEPS;
    const uint4* source = (const uint4*)(q + ((size_t)row_of(query) * HEADS + head_of(query)) * (DIM + ROPE)) + 2 * step;
    raw[round][0] = __ldcg(source), raw[round][1] = __ldcg(source + 1);
  }
#pragma unroll
  for (int i = 0; i < STAGES; ++i) fetch(i, ahead[i], split * KEYS + i * stride);
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    int query = (round * THREADS + threadIdx.x) / STEPS, step = (round * THREADS + threadIdx.x) % STEPS;
    uint4 a = raw[round][0], b = raw[round][1];
    if (FP8 && step < DIM / 16) {  // Widening leaves a key's channels shuffled, so the queries' are shuffled to match.
      auto half = [](Word x) { return cvt_satfinite_f16x2(half_of(x, 0), half_of(x, 1)); };
      uint4 even = {half(a.x), half(a.z), half(b.x), half(b.z)};
      b = {half(a.y), half(a.w), half(b.y), half(b.w)}, a = even;
    }
    if (query < QUERIES) {
      *(uint4*)(shared->queries[step / 4] + swizzled(query, step % 4 * 2)) = a;
      *(uint4*)(shared->queries[step / 4] + swizzled(query, step % 4 * 2 + 1)) = b;
    }
  }
  if (WIDE) fence_proxy_async();
  __syncthreads();
  Right kept[KEEP_QUERIES ? STEPS / 4 : 1];
#pragma unroll
  for (int i = 0; i < (KEEP_QUERIES ? STEPS / 4 : 0); ++i) kept[i] = Right(shared->queries[i]);

  float sums[DIM / 64][FRAGMENT] = {}, mass[COLUMNS] = {}, top[COLUMNS];
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) top[i] = NO_SCORE;
  for (int first = split * KEYS, stage = 0; first < count; first += stride, stage = (stage + 1) % STAGES) {
    cp_async_wait_group<STAGES - 1>();
    __syncwarp();  // A warp scores the keys that it fetched itself.
    const Word tile = shared_address(shared->tiles[stage]);
    constexpr int CHAINS = WIDE || !LATENT ? 1 : 32 / QUERIES;  // GEMMs that do not wait for each other.
    float scores[CHAINS + 1][FRAGMENT] = {};                      // The last are those of the rotated part.
    fence_sums(scores);
#pragma unroll
    for (int slab = 0; slab < STEPS / 4; ++slab) {
      Word left[4][4], x[4], keys = tile + (slab < DIM / 64 ? slab / (1 + FP8) * SLAB : FIRST * KEYS);
      const Right right = KEEP_QUERIES ? kept[slab] : Right(shared->queries[slab]);
      if (FP8 && slab < DIM / 64) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          ldmatrix_x4(x, keys + swizzled(16 * warp + lane % 16, slab % 2 * 4 + 2 * i + lane / 16));
#pragma unroll
          for (int j = 0; j < 4; ++j) cvt_f16x2_e4m3x2(x[j], left[2 * i + j / 2][j % 2], left[2 * i + j / 2][j % 2 + 2]);
        }
        multiply<true>(scores[slab % CHAINS], left, right);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) ldmatrix_x4(left[i], keys + swizzled(16 * warp + lane % 16, 2 * i + lane / 16));
        multiply<false>(scores[slab < DIM / 64 ? slab % CHAINS : CHAINS], left, right);
      }
      await_gemms<1>();
    }

    // An FP8 value's scale joins its score, so that float16 can hold the weights however small the scales are.
    float key_scale[2], shift[2], inverse[2], *score = scores[0];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int key = 16 * warp + 8 * i + lane / 4;
      float value_scale = FP8 ? fmaxf(shared->scales[stage][!LATENT][key], 1e-20f) : 1;
      key_scale[i] = (FP8 ? shared->scales[stage][0][key] : 1) * (scale * LOG2E);
      shift[i] = FP8 ? __log2f(value_scale) : 0, inverse[i] = FP8 ? __fdividef(1, value_scale) : 1;
    }
    await_gemms();
    fence_sums(scores);
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i) {
#pragma unroll
      for (int chain = 1; chain < CHAINS; ++chain) score[i] += scores[chain][i];
      score[i] = score[i] * key_scale[i / 2 % 2] + shift[i / 2 % 2];
      if (ROPE) score[i] += scores[CHAINS][i] * (scale * LOG2E);
    }
    if (first + KEYS > common) {
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i) {
        int seen = SPARSE ? count : shared->seen[column(column_of(i))];
        if (first + 16 * warp + i / 2 % 2 * 8 + lane / 4 >= seen) score[i] = __int_as_float(0xff800000);
      }
    }

    // `top` is raised only when a score passes it by SLACK, which spares most tiles the search for their maxima.
    float added[COLUMNS];
    auto weigh = [&] {
      float highest = 0;
#pragma unroll
      for (int j = 0; j < QUERIES / 8; ++j) {
        float w[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          w[i] = score[4 * j + i] - top[2 * j + i % 2];
          highest = fmaxf(highest, w[i]), w[i] = ex2_approx(w[i]);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) added[2 * j + i] = mass[2 * j + i] + w[i] * inverse[0] + w[i + 2] * inverse[1];
        const Word target = shared_address(shared->weights) + swizzled(8 * j + lane % 8, 2 * warp + lane / 8 % 2);
        stmatrix_x2_trans(target, pack<FP8>(w[0], w[1]), pack<FP8>(w[2], w[3]));
      }
      if (WIDE) fence_proxy_async();
      return __syncthreads_or(highest > SLACK);
    };
    if (first == split * KEYS || weigh()) {
#pragma unroll
      for (int i = 0; i < COLUMNS; ++i) added[i] = fmaxf(top[i], fmaxf(score[i / 2 * 4 + i % 2], score[i / 2 * 4 + i % 2 + 2]));
      reduce<false>(added);
#pragma unroll
      for (int i = 0; i < COLUMNS; ++i) {
        float decay = ex2_approx(top[i] - added[i]);
        top[i] = added[i], mass[i] *= decay;
#pragma unroll
        for (int j = 0; j < DIM / 32; ++j) sums[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2] *= decay;
      }
      weigh();
    }
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) mass[i] = added[i];

    const Right weights(shared->weights);
    fence_sums(sums);
#pragma unroll
    for (int m = 0; m < DIM / 64; ++m) {
      Word left[4][4], x[4], values = tile + (LATENT ? 0 : FIRST * KEYS) + m / (1 + FP8) * SLAB;
#pragma unroll
      for (int i = 0; i < (FP8 ? 2 : 4); ++i) {
        if (FP8) {  // A thread's two rows of the GEMM become an even channel and the odd one after it.
          ldmatrix_x4_trans(x, values + swizzled(32 * i + lane, m % 2 * 4 + warp));
#pragma unroll
          for (int j = 0; j < 4; ++j)
            cvt_f16x2_e4m3x2(__byte_perm(x[j], 0, 0x3120), left[2 * i + j / 2][j % 2 * 2], left[2 * i + j / 2][j % 2 * 2 + 1]);
        } else {
          ldmatrix_x4_trans(left[i], values + swizzled(16 * i + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2));
        }
      }
      multiply<FP8>(sums[m], left, weights);
      await_gemms<1>();
    }
    await_gemms();
    fence_sums(sums);
    int4 next = shared->indices[stage][own / 4];
    __syncthreads();
    fetch(stage, next, first + STAGES * stride);
  }

  float earlier_lse[COLUMNS];  // Base 2. It is read ahead of the barrier in `reduce`, since other threads overwrite it.
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) {
    int at = shared->results[column(i)];
    earlier_lse[i] = INTO && at >= 0 ? __ldcg(lse + at) * LOG2E : NO_SCORE;
  }
  reduce<true>(mass);
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) {
    long long at = shared->results[column(i)];
    if (at < 0) continue;
    float total_lse = top[i] + __log2f(mass[i]), factor = __fdividef(1, fmaxf(mass[i], 1e-30f)), earlier_share = 0;
    if (INTO) {
      const float higher = fmaxf(total_lse, earlier_lse[i]);
      const float ours = ex2_approx(total_lse - higher), theirs = ex2_approx(earlier_lse[i] - higher);
      factor *= __fdividef(ours, ours + theirs);
      earlier_share = __fdividef(theirs, ours + theirs);
      total_lse = higher + __log2f(ours + theirs);
    }
    if (threadIdx.x < 4) lse[at] = total_lse * (1 / LOG2E);
#pragma unroll
    for (int m = 0; m < DIM / 64; ++m) {
      float low = sums[m][i / 2 * 4 + i % 2] * factor, high = sums[m][i / 2 * 4 + i % 2 + 2] * factor;
      unsigned short* target = out + at * DIM + 64 * m + 16 * warp;
      if (INTO && earlier_share > 0) {
        low += earlier_share * __uint_as_float(__ldcg(target + (FP8 ? lane / 4 * 2 : lane / 4)) << 16);
        high += earlier_share * __uint_as_float(__ldcg(target + (FP8 ? lane / 4 * 2 + 1 : lane / 4 + 8)) << 16);
      }
      Word pair = cvt_bf16x2(low, high);
      if (FP8) ((Word*)target)[lane / 4] = pair;
      else target[lane / 4] = pair, target[lane / 4 + 8] = pair >> 16;
    }
  }
}
