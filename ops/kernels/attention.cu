// Attention for few queries, which is bound by reading keys: sparse MLA, and dense MLA and GQA in decode.
// It is CUDA C++ because Triton would pass a widened FP8 tile through shared memory again for each GEMM.
//
// A block takes QUERIES of the queries that one group of rows has for one KV head, and every n-th tile of 64 keys.
// Both GEMMs are transposed, with keys along M and queries along N, so 8 queries need no padding. A tile stays in
// shared memory as it is cached, and is widened in registers. The four warps divide its keys for Q K, and its channels
// for P V.
//
// The host defines:
//   SPARSE     the keys come from a selection, not from pages
//   LATENT     `k_cache` holds MLA's latents, which are also the values, and `aux_cache` their ROPE channels, if any.
//              Without it, `aux_cache` holds the values
//   INTO       `out` and `lse` hold attention over other keys, and this is merged into them
//   RESIDENT   blocks on a multiprocessor
//   PREFETCH   tiles sent to L2 ahead of the wait
//   FP8, DIM, ROPE, KV_HEADS, HEADS_PER_KV, QUERIES and STAGES
//
// Before it waits, it reads the batch and a selection. The selection may be stale then, so it serves only to prefetch.

#include "ptx.cu"

#define USE_WGMMA (QUERIES > 16)  // Then `wgmma` beats `mma.sync`.

typedef unsigned Word;
constexpr int KEYS = 64;
constexpr int ROW_BYTES = 128;
constexpr int SLAB = KEYS * ROW_BYTES;
constexpr int QUERY_SLAB = QUERIES * ROW_BYTES;
constexpr int HEADS = KV_HEADS * HEADS_PER_KV;
constexpr int K_BYTES = DIM * (FP8 ? 1 : 2);  // Of a key's vector in each cache.
constexpr int AUX_BYTES = LATENT ? 2 * ROPE : K_BYTES;
constexpr int FRAGMENT = QUERIES / 2, COLUMNS = QUERIES / 4;  // A thread's share of a GEMM, and of the queries.
constexpr bool KEEP_QUERIES = QUERIES == 8 && RESIDENT <= 2;  // Registers have room for the queries.
constexpr float NO_SCORE = -1e30f;
constexpr float RESCALE_THRESHOLD = 8;
constexpr float LOG2E = 1.44269504f;

// Matrices are cut into slabs, as `swizzled` in ptx.cu describes.
struct Shared {
  char tiles[STAGES][(K_BYTES + AUX_BYTES) * KEYS], queries[(DIM + ROPE) / 64][QUERY_SLAB], weights[QUERY_SLAB];
  float scales[STAGES][2][KEYS], partial[QUERIES][4];
  int4 indices[STAGES][KEYS / 4];  // Where the keys are that each stage takes next.
  int seen[QUERIES], results[QUERIES];  // How many keys each query sees, and which vector of `out` is its own.
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(1024) Shared shared[];

// Columns are queries. These give a thread's i-th column, and which of its columns an accumulator belongs to.
__device__ int column(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
__device__ int column_of(int element) { return element / 4 * 2 + element % 2; }

// Weights and queries meet FP8 keys in float16, and other keys in bfloat16.
template <bool HALF> __device__ Word pack(float low, float high) {
  return HALF ? cvt_satfinite_f16x2(low, high) : cvt_bf16x2(low, high);
}

// A GEMM's B operand, which is one slab: four steps of 16 along the inner dimension.
struct OperandB {
  Word at, fragments[USE_WGMMA ? 1 : QUERIES / 8][8];
  OperandB() = default;
  __device__ OperandB(const char* slab) : at(shared_address(slab)) {
    if (USE_WGMMA) return;
#pragma unroll
    for (int i = 0; i < QUERIES / 4; ++i)
      ldmatrix_x4(fragments[i / 2] + i % 2 * 4,
                  at + swizzled(i / 2 * 8 + threadIdx.x % 8, i % 2 * 4 + threadIdx.x / 8 % 4));
  }
};

// Add to `sums` a warp's 16 x 64 A operand, `left`, times `right`. If USE_WGMMA, it is done only after `await_gemms`.
template <bool HALF> __device__ void multiply(float* sums, Word (*left)[4], const OperandB& right) {
  float unused[32], *accumulators[32];  // As `wgmma_m64k16` takes them.
#pragma unroll
  for (int i = 0; i < 32; ++i) accumulators[i] = i < FRAGMENT ? sums + i : unused + i;
  if (USE_WGMMA) wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const Word* a = left[step];
#if USE_WGMMA
    unsigned long long descriptor = 1ull << 62 | 64ull << 32 | 1 << 16 | (right.at / 16 % (1 << 14) + 2 * step);
    wgmma_m64k16<QUERIES, HALF>(accumulators, a, descriptor);
#else
#pragma unroll
    for (int j = 0; j < QUERIES / 8; ++j) {
      const Word* b = right.fragments[j] + 2 * step;
      float** d = accumulators + 4 * j;
      if (HALF) MMA_M16N8K16("f16", *d[0], *d[1], *d[2], *d[3], a, b[0], b[1]);
      else MMA_M16N8K16("bf16", *d[0], *d[1], *d[2], *d[3], a, b[0], b[1]);
    }
#endif
  }
  if (USE_WGMMA) wgmma_commit_group();
}

// `mma.sync` is done when it returns, so only `wgmma` needs these.
template <int PENDING = 0> __device__ void await_gemms() {
  if (USE_WGMMA) wgmma_wait_group<PENDING>();
}
template <int N> __device__ void fence_sums(float (&sums)[N][FRAGMENT]) {
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (USE_WGMMA) fence_operands(sums[i]);
}

// Each column's maximum or sum over the whole block.
template <bool SUM> __device__ void reduce(float (&x)[COLUMNS]) {
  auto join = [](float a, float b) { return SUM ? a + b : fmaxf(a, b); };
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) {
    for (int lanes = 4; lanes < 32; lanes *= 2) x[i] = join(x[i], __shfl_xor_sync(FULL_MASK, x[i], lanes));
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
// The grid is `units` tiles of queries times the splits of their keys. `cache_vectors` counts the vectors in the cache.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
attend(const unsigned short* q, const char* k_cache, const float* k_scales, const char* aux_cache,
       const float* aux_scales, const int* table, const int* slots, const int* visible, unsigned short* out,
       float* lse, float scale, int group, int width, int cache_vectors, int units) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (SPARSE) group = 1;
  const int unit = blockIdx.x % units;
  const int split = blockIdx.x / units;
  const int splits = gridDim.x / units;
  const int kv_head = unit % KV_HEADS;
  const int query_tiles = (group * HEADS_PER_KV + QUERIES - 1) / QUERIES;
  const int group_index = unit / KV_HEADS / query_tiles;
  const int first_query = unit / KV_HEADS % query_tiles * QUERIES;
  const int queries = min(QUERIES, group * HEADS_PER_KV - first_query);
  const int stride = splits * KEYS;
  const int own_key = 16 * warp + lane / 8 * 4;
  auto row_of = [&](int query) {
    return SPARSE ? group_index : group_index * group + (first_query + min(query, queries - 1)) / HEADS_PER_KV;
  };
  auto head_of = [&](int query) { return kv_head * HEADS_PER_KV + (first_query + query) % HEADS_PER_KV; };
  table += (SPARSE ? group_index : __ldcg(slots + group_index)) * (long long)width;

  // Eight threads move the same four keys of the tile that starts at key `first`.
  auto table_entry = [&](Word first) {
    return table + (SPARSE ? min(first + own_key, width - 4) : min(first / KEYS, width - 1));
  };
  auto cache_vector = [&](int4 at, int i) -> Word {
    return SPARSE ? (i == 0 ? at.x : i == 1 ? at.y : i == 2 ? at.z : at.w)
                  : (at.x * KEYS + own_key + i) * KV_HEADS + kv_head;
  };
  int count, min_count;  // The keys that some row sees, and that every row does.
  int4 ahead[STAGES];
  auto read_indices = [&] {
#pragma unroll
    for (int i = 0; i < STAGES; ++i) {
      const int* at = table_entry(split * KEYS + i * stride);
      ahead[i] = SPARSE ? __ldcg((const int4*)at) : make_int4(__ldcg(at), 0, 0, 0);
    }
    count = min_count = __ldcg(visible + row_of(lane));
    if (SPARSE) return;
    int later = __ldcg(visible + row_of(32 + lane));
    if (warp == 0 && lane < QUERIES) shared->seen[lane] = count;
    if (warp == 0 && 32 + lane < QUERIES) shared->seen[32 + lane] = later;
    count = __reduce_max_sync(FULL_MASK, max(count, later));
    min_count = __reduce_min_sync(FULL_MASK, min(min_count, later));
  };
  auto fetch = [&](int stage, int4 at, int first) {
    if (first < count) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bool live = first + own_key + i < count;
        size_t key = live ? cache_vector(at, i) : 0;
        Word target = shared_address(shared->tiles[stage]) + swizzled(own_key + i, lane % 8);
#pragma unroll
        for (int byte = 0; byte < K_BYTES + AUX_BYTES; byte += ROW_BYTES) {
          const char* source =
              byte < K_BYTES ? k_cache + key * K_BYTES + byte : aux_cache + key * AUX_BYTES + (byte - K_BYTES);
          cp_async<16>(target + byte * KEYS, source + lane % 8 * 16, live);
        }
      }
      int i = lane % 4, is_aux = lane / 4 % 2;
      bool live = first + own_key + i < count;
      if (FP8 && !(LATENT && is_aux))
        cp_async<4>(shared_address(&shared->scales[stage][is_aux][own_key + i]),
                    (is_aux ? aux_scales : k_scales) + (live ? cache_vector(at, i) : 0), live);
      // The next keys' indices come the same way. A plain load would queue behind the copies, and drain them.
      if (lane % 8 == 0)
        cp_async_ca<SPARSE ? 16 : 4>(shared_address(&shared->indices[stage][own_key / 4]),
                                     table_entry(first + STAGES * stride));
    }
    cp_async_commit_group();
  };

  // The batch was complete before `mla_latents` or `gqa_query` released, so it can be read ahead of the wait. So was
  // the selection in most layers, which reuse an earlier one. Where that is still being written, only the prefetch is
  // wasted.
  read_indices();
  if (int query = threadIdx.x; query < QUERIES)
    shared->results[query] = query < queries ? (row_of(query) * splits + split) * HEADS + head_of(query) : -1;
  Word expected[PREFETCH + 1];
#pragma unroll
  for (int i = 0; i < PREFETCH; ++i) {
    int at = __ldcg(table_entry(split * KEYS + i * stride) + (SPARSE ? lane % 4 : 0));
    expected[i] = cache_vector({at, at, at, at}, lane % 4);
  }
#pragma unroll
  for (int i = 0; i < PREFETCH; ++i) {
    int first = split * KEYS + i * stride, is_aux = lane / 4 % 2;
    size_t key = expected[i];
    if (first + own_key + lane % 4 >= count || key >= cache_vectors) continue;
    if (FP8 && !is_aux) prefetch_l2(k_scales + key);
    if (AUX_BYTES || !is_aux)
      cp_async_bulk_prefetch_l2(is_aux ? aux_cache + key * AUX_BYTES : k_cache + key * K_BYTES,
                                is_aux ? AUX_BYTES : K_BYTES);
  }
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();  // Any sooner, and later kernels crowd ours onto few multiprocessors.
  if (SPARSE) read_indices();
  if (INTO && split * KEYS >= count) return;

  constexpr int STEPS = (DIM + ROPE) / 16;
  constexpr int ROUNDS = (QUERIES * STEPS + THREADS - 1) / THREADS;
  uint4 raw[ROUNDS][2];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    int query = (round * THREADS + threadIdx.x) / STEPS;
    int step = (round * THREADS + threadIdx.x) % STEPS;
    const uint4* source =
        (const uint4*)(q + ((size_t)row_of(query) * HEADS + head_of(query)) * (DIM + ROPE)) + 2 * step;
    raw[round][0] = __ldcg(source);
    raw[round][1] = __ldcg(source + 1);
  }
#pragma unroll
  for (int i = 0; i < STAGES; ++i) fetch(i, ahead[i], split * KEYS + i * stride);
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    int query = (round * THREADS + threadIdx.x) / STEPS;
    int step = (round * THREADS + threadIdx.x) % STEPS;
    uint4 a = raw[round][0], b = raw[round][1];
    if (FP8 && step < DIM / 16) {  // Widening leaves a key's channels shuffled, so the queries' are shuffled to match.
      auto half = [](Word x) { return cvt_satfinite_f16x2(unpack_bf16(x, 0), unpack_bf16(x, 1)); };
      uint4 even = {half(a.x), half(a.z), half(b.x), half(b.z)};
      b = {half(a.y), half(a.w), half(b.y), half(b.w)};
      a = even;
    }
    if (query < QUERIES) {
      *(uint4*)(shared->queries[step / 4] + swizzled(query, step % 4 * 2)) = a;
      *(uint4*)(shared->queries[step / 4] + swizzled(query, step % 4 * 2 + 1)) = b;
    }
  }
  if (USE_WGMMA) fence_proxy_async();
  __syncthreads();
  OperandB query_fragments[KEEP_QUERIES ? STEPS / 4 : 1];
#pragma unroll
  for (int i = 0; i < (KEEP_QUERIES ? STEPS / 4 : 0); ++i) query_fragments[i] = OperandB(shared->queries[i]);

  // The online softmax, in base 2.
  float sums[DIM / 64][FRAGMENT] = {}, exp_sum[COLUMNS] = {}, running_max[COLUMNS];
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) running_max[i] = NO_SCORE;
  for (int first = split * KEYS, stage = 0; first < count; first += stride, stage = (stage + 1) % STAGES) {
    cp_async_wait_group<STAGES - 1>();
    __syncwarp();  // A warp scores the keys that it fetched itself.
    const Word tile = shared_address(shared->tiles[stage]);
    constexpr int CHAINS = USE_WGMMA || !LATENT ? 1 : 32 / QUERIES;  // GEMMs that do not wait for each other.
    float scores[CHAINS + 1][FRAGMENT] = {};  // The last are those of the RoPE channels.
    fence_sums(scores);
#pragma unroll
    for (int slab = 0; slab < STEPS / 4; ++slab) {
      Word left[4][4], x[4], keys = tile + (slab < DIM / 64 ? slab / (1 + FP8) * SLAB : K_BYTES * KEYS);
      const OperandB right = KEEP_QUERIES ? query_fragments[slab] : OperandB(shared->queries[slab]);
      if (FP8 && slab < DIM / 64) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          ldmatrix_x4(x, keys + swizzled(16 * warp + lane % 16, slab % 2 * 4 + 2 * i + lane / 16));
#pragma unroll
          for (int j = 0; j < 4; ++j)
            cvt_f16x2_e4m3x2(x[j], left[2 * i + j / 2][j % 2], left[2 * i + j / 2][j % 2 + 2]);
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
      shift[i] = FP8 ? __log2f(value_scale) : 0;
      inverse[i] = FP8 ? __fdividef(1, value_scale) : 1;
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
    if (first + KEYS > min_count) {
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i) {
        int seen = SPARSE ? count : shared->seen[column(column_of(i))];
        if (first + 16 * warp + i / 2 % 2 * 8 + lane / 4 >= seen) score[i] = __int_as_float(0xff800000);
      }
    }

    // `running_max` is raised only when a score passes it by RESCALE_THRESHOLD, which spares most tiles the search for
    // their maxima.
    float updated[COLUMNS];  // The next `exp_sum`, and meanwhile the next `running_max`.
    auto write_weights = [&] {  // Writes the softmax's weights, and says whether `running_max` must be raised first.
      float highest = 0;
#pragma unroll
      for (int j = 0; j < QUERIES / 8; ++j) {
        float w[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          w[i] = score[4 * j + i] - running_max[2 * j + i % 2];
          highest = fmaxf(highest, w[i]);
          w[i] = ex2_approx(w[i]);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) updated[2 * j + i] = exp_sum[2 * j + i] + w[i] * inverse[0] + w[i + 2] * inverse[1];
        const Word target = shared_address(shared->weights) + swizzled(8 * j + lane % 8, 2 * warp + lane / 8 % 2);
        stmatrix_x2_trans(target, pack<FP8>(w[0], w[1]), pack<FP8>(w[2], w[3]));
      }
      if (USE_WGMMA) fence_proxy_async();
      return __syncthreads_or(highest > RESCALE_THRESHOLD);
    };
    if (first == split * KEYS || write_weights()) {
#pragma unroll
      for (int i = 0; i < COLUMNS; ++i)
        updated[i] = fmaxf(running_max[i], fmaxf(score[i / 2 * 4 + i % 2], score[i / 2 * 4 + i % 2 + 2]));
      reduce<false>(updated);
#pragma unroll
      for (int i = 0; i < COLUMNS; ++i) {
        float correction = ex2_approx(running_max[i] - updated[i]);
        running_max[i] = updated[i];
        exp_sum[i] *= correction;
#pragma unroll
        for (int j = 0; j < DIM / 32; ++j) sums[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2] *= correction;
      }
      write_weights();
    }
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) exp_sum[i] = updated[i];

    const OperandB weights(shared->weights);
    fence_sums(sums);
#pragma unroll
    for (int m = 0; m < DIM / 64; ++m) {
      Word left[4][4], x[4], values = tile + (LATENT ? 0 : K_BYTES * KEYS) + m / (1 + FP8) * SLAB;
#pragma unroll
      for (int i = 0; i < (FP8 ? 2 : 4); ++i) {
        if (FP8) {  // A thread's two rows of the GEMM become an even channel and the odd one after it.
          ldmatrix_x4_trans(x, values + swizzled(32 * i + lane, m % 2 * 4 + warp));
#pragma unroll
          for (int j = 0; j < 4; ++j)
            cvt_f16x2_e4m3x2(__byte_perm(x[j], 0, 0x3120), left[2 * i + j / 2][j % 2 * 2],
                             left[2 * i + j / 2][j % 2 * 2 + 1]);
        } else {
          ldmatrix_x4_trans(left[i], values + swizzled(16 * i + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2));
        }
      }
      multiply<FP8>(sums[m], left, weights);
      await_gemms<1>();
    }
    await_gemms();
    fence_sums(sums);
    int4 next = shared->indices[stage][own_key / 4];
    __syncthreads();
    fetch(stage, next, first + STAGES * stride);
  }

  // Base 2. It is read ahead of the barrier in `reduce`, since other threads overwrite it.
  float earlier_lse[COLUMNS];
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) {
    int at = shared->results[column(i)];
    earlier_lse[i] = INTO && at >= 0 ? __ldcg(lse + at) * LOG2E : NO_SCORE;
  }
  reduce<true>(exp_sum);
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) {
    long long at = shared->results[column(i)];
    if (at < 0) continue;
    float total_lse = running_max[i] + __log2f(exp_sum[i]);
    float factor = __fdividef(1, fmaxf(exp_sum[i], 1e-30f));
    float earlier_share = 0;
    if (INTO) {
      const float higher = fmaxf(total_lse, earlier_lse[i]);
      const float ours = ex2_approx(total_lse - higher);
      const float theirs = ex2_approx(earlier_lse[i] - higher);
      factor *= __fdividef(ours, ours + theirs);
      earlier_share = __fdividef(theirs, ours + theirs);
      total_lse = higher + __log2f(ours + theirs);
    }
    if (threadIdx.x < 4) lse[at] = total_lse * (1 / LOG2E);
#pragma unroll
    for (int m = 0; m < DIM / 64; ++m) {
      float low = sums[m][i / 2 * 4 + i % 2] * factor;
      float high = sums[m][i / 2 * 4 + i % 2 + 2] * factor;
      unsigned short* target = out + at * DIM + 64 * m + 16 * warp;
      if (INTO && earlier_share > 0) {
        low += earlier_share * __uint_as_float(__ldcg(target + (FP8 ? lane / 4 * 2 : lane / 4)) << 16);
        high += earlier_share * __uint_as_float(__ldcg(target + (FP8 ? lane / 4 * 2 + 1 : lane / 4 + 8)) << 16);
      }
      Word pair = cvt_bf16x2(low, high);
      if (FP8) {
        ((Word*)target)[lane / 4] = pair;
      } else {
        target[lane / 4] = pair;
        target[lane / 4 + 8] = pair >> 16;
      }
    }
  }
}
