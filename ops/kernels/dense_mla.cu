// Dense MLA for many queries over a BF16 cache, at the published widths. The host defines HEADS.
//
// A block takes 64 of one group's queries, and every n-th page. Their sums fill the registers of two warpgroups, which
// halve the channels. The first also scores a page, while the second fetches the next: Triton cannot divide work so.
//
// Before it waits, it reads the batch and its page table.

#include "ptx.cu"

typedef unsigned Word;
typedef unsigned long long Descriptor;
constexpr int TILE = 64;  // Queries in a block, and keys in a page.
constexpr int ROW_BYTES = 128;
constexpr int SLAB = TILE * ROW_BYTES;
constexpr int RANK = 512;
constexpr int SLABS = RANK / 64 + 1;
constexpr float NO_SCORE = -1e30f, LOG2E = 1.44269504f;

// A slab holds 64 channels of 64 queries or keys. The last has their RoPE channels.
struct Shared {
  char queries[SLABS][SLAB], pages[2][SLABS][SLAB];
  // These two pass from each thread of the first warpgroup to the same thread of the second.
  uint4 weights[4][128];
  float2 factors[128];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == 256);
extern __shared__ __align__(1024) Shared shared[];

__device__ Descriptor describe(const void* at) { return wgmma_descriptor(shared_address(at)); }

// Start copying the first `count` of 64 vectors, whose two parts have these strides in bytes. The rest become zeros.
__device__ void fetch(char (*slabs)[SLAB], const char* latents, int stride, const char* ropes, int rope_stride,
                      int count) {
#pragma unroll
  for (int i = 0; i < 4 * SLABS; ++i) {
    int slab = i % SLABS;
    int row = i / SLABS * 16 + threadIdx.x / 8 % 16;
    int chunk = threadIdx.x % 8;
    int from = min(row, count - 1);
    const char* source = slab < SLABS - 1 ? latents + from * stride + slab * ROW_BYTES : ropes + from * rope_stride;
    cp_async<16>(shared_address(slabs[slab]) + swizzled(row, chunk), source + chunk * 16, row < count);
  }
}

// Run the GEMMs that `issue` starts, and keep the compiler from moving arithmetic on their `sums` among them.
template <int N, class Issue> __device__ void run_gemms(float (&sums)[N], Issue issue) {
  fence_operands(sums);
  wgmma_fence();
  issue();
  wgmma_commit_group();
  wgmma_wait_group<0>();
  fence_operands(sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
dense_mla(const char* q, const char* latents, const char* ropes, const int* table, const int* slots, const int* visible,
          uint2* out, float* lse, float scale, int group, int width, int units) {
  const int lane = threadIdx.x % 32;
  const int thread = threadIdx.x % 128;
  const int warpgroup = __shfl_sync(FULL_MASK, threadIdx.x / 128, 0);
  const int unit = blockIdx.x % units;
  const int split = blockIdx.x / units;
  const int splits = gridDim.x / units;
  const int query_tiles = (group * HEADS + TILE - 1) / TILE;
  const int query_offset = unit % query_tiles * TILE;
  const int first_query = unit / query_tiles * group * HEADS + query_offset;
  const int queries = min(TILE, group * HEADS - query_offset);
  const int row = thread / 32 * 16 + lane / 4;  // A thread has this query and the eighth after it.
  auto seen_by = [&](int query) { return query < queries ? __ldcg(visible + (first_query + query) / HEADS) : 0; };
  auto page_at = [&](int number) { return __ldcg(table + min(number, width - 1)); };

  // The batch was complete before `mla_latents` released, so it can be read ahead of the wait.
  table += __ldcg(slots + unit / query_tiles) * (long long)width;
  const int seen[2] = {seen_by(row), seen_by(row + 8)};
  const int count = __reduce_max_sync(FULL_MASK, max(seen_by(lane), seen_by(lane + 32)));
  int page = page_at(split), next = page_at(split + splits);
  auto fetch_page = [&](int stage, int number) {  // Fetches the request's page of this number.
    size_t key = size_t(page) * TILE;
    page = next;
    next = page_at(number + 2 * splits);
    if (number * TILE < count)
      fetch(shared->pages[stage], latents + key * 2 * RANK, 2 * RANK, ropes + key * ROW_BYTES, ROW_BYTES,
            count - number * TILE);
  };
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  q += size_t(first_query) * SLABS * ROW_BYTES;
  if (warpgroup) fetch_page(0, split);
  else if (split * TILE < count) fetch(shared->queries, q, SLABS * ROW_BYTES, q + 2 * RANK, SLABS * ROW_BYTES, queries);

  float sums[128] = {}, running_max[2] = {NO_SCORE, NO_SCORE}, exp_sum[2] = {};
  for (int number = split, stage = 0; number * TILE < count; number += splits, stage ^= 1) {
    cp_async_wait_all();
    fence_proxy_async();
    __syncthreads();
    const Descriptor keys = describe(shared->pages[stage]);
    if (warpgroup) {
      fetch_page(stage ^ 1, number + splits);
    } else {
      float scores[32] = {}, correction[2];
      run_gemms(scores, [&] {
#pragma unroll
        for (int step = 0; step < 4 * SLABS; ++step) {
          int at = step / 4 * (SLAB / 16) + step % 4 * 2;
          wgmma_m64n64k16(scores, describe(shared->queries) + at, keys + at);
        }
      });
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        int visible_keys = seen[i] - number * TILE - lane % 4 * 2;
        float highest = running_max[i];
#pragma unroll
        for (int j = 0; j < 16; ++j) {
          float& score = scores[j / 2 * 4 + 2 * i + j % 2];
          score = j / 2 * 8 + j % 2 < visible_keys ? score * (scale * LOG2E) : __int_as_float(0xff800000);
          highest = fmaxf(highest, score);
        }
        for (int lanes = 1; lanes < 4; lanes *= 2) highest = fmaxf(highest, __shfl_xor_sync(FULL_MASK, highest, lanes));
        correction[i] = ex2_approx(running_max[i] - highest);
        running_max[i] = highest;
        exp_sum[i] *= correction[i];
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        scores[i] = ex2_approx(scores[i] - running_max[i / 2 % 2]);
        exp_sum[i / 2 % 2] += scores[i];
      }
#pragma unroll
      for (int i = 0; i < 32; i += 8)
        shared->weights[i / 8][thread] = {
            cvt_bf16x2(scores[i], scores[i + 1]), cvt_bf16x2(scores[i + 2], scores[i + 3]),
            cvt_bf16x2(scores[i + 4], scores[i + 5]), cvt_bf16x2(scores[i + 6], scores[i + 7])};
      shared->factors[thread] = {correction[0], correction[1]};
    }
    __syncthreads();
    const float2 correction = shared->factors[thread];
    uint4 a[4];
#pragma unroll
    for (int step = 0; step < 4; ++step) a[step] = shared->weights[step][thread];
    if (__any_sync(FULL_MASK, correction.x < 1 || correction.y < 1)) {
#pragma unroll
      for (int i = 0; i < 128; ++i) sums[i] *= i / 2 % 2 ? correction.y : correction.x;
    }
    run_gemms(sums, [&] {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const Descriptor values = keys + (4 * warpgroup + i % 4) * (SLAB / 16) + i / 4 * ROW_BYTES;
        const Word weights[4] = {a[i / 4].x, a[i / 4].y, a[i / 4].z, a[i / 4].w};
        wgmma_m64n64k16<false, true>(sums + i % 4 * 32, weights, values);
      }
    });
  }

  for (int i = 0; i < 4; ++i) exp_sum[i % 2] += __shfl_xor_sync(FULL_MASK, exp_sum[i % 2], 1 + i / 2);
  __syncthreads();
  if (!warpgroup) shared->factors[thread] = {1 / fmaxf(exp_sum[0], 1e-30f), 1 / fmaxf(exp_sum[1], 1e-30f)};
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int query = first_query + row + 8 * i;
    const size_t at = (size_t(query / HEADS) * splits + split) * HEADS + query % HEADS;
    const float factor = i ? shared->factors[thread].y : shared->factors[thread].x;
    const float* d = sums + 2 * i;
    const bool live = row + 8 * i < queries, odd = lane % 2;
    if (live && !warpgroup) lse[at] = (running_max[i] + __log2f(exp_sum[i])) * (1 / LOG2E);
#pragma unroll
    for (int j = 0; j < 128; j += 8) {  // Neighbours trade pairs of channels, so that each store fills whole sectors.
      Word low = cvt_bf16x2(d[j] * factor, d[j + 1] * factor);
      Word high = cvt_bf16x2(d[j + 4] * factor, d[j + 5] * factor);
      Word got = __shfl_xor_sync(FULL_MASK, odd ? low : high, 1);
      if (live)
        out[at * (RANK / 4) + 64 * warpgroup + j / 2 + 2 * odd + lane / 2 % 2] =
            odd ? uint2{got, high} : uint2{low, got};
    }
  }
}
