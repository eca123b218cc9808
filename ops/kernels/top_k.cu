// The exact top-k of the indexer's scores: results in rising position, and ties to the lower position.
// It is CUDA C++ because Triton offers neither atomics in shared memory nor clusters.
//
// A cluster of blocks takes a row, and each block a slice of it. The block lists its slice in shared memory; if that is
// too long, only the scores above a threshold guessed from a sample. A radix select then runs on these shortlists, or
// on the whole row if the guess proves bad.
//
// The host defines TOP_K, PAGE, CLUSTER, THREADS and SHARED_BYTES. Scores are ints that order as their floats do, and
// never LOWEST.
//
// Before it waits, it reads at most the batch, which was complete before `mla_latents` released.

#include "ptx.cu"

constexpr int CAPACITY = 8192;  // Of the shortlist.
constexpr int RADIX_BITS = 10, BINS = 1 << RADIX_BITS;
constexpr int HIGHEST = 0x7fffffff, LOWEST = -HIGHEST - 1;

struct alignas(16) Int4 {
  int at[4];
};

struct alignas(16) Shared {
  int scores[CAPACITY], keys[CAPACITY];  // The shortlist, in rising order of key.
  // Rounds take the two histograms in turn, so that one is cleared while peers read the other.
  int bins[2][BINS], coarse[2][BINS / 32];
  int sums[2][32], found[4], block_sums[4];
  int chosen[TOP_K];  // Places in the shortlist.
};
static_assert(sizeof(Shared) <= SHARED_BYTES && 2 * TOP_K <= CAPACITY && TOP_K % 4 == 0);
extern __shared__ Shared shared[];

#ifdef __CUDACC__
__device__ void sync_cluster() {
  if (CLUSTER == 1) return __syncthreads();
  barrier_cluster_relaxed();
}
__device__ int read_peer(const int* mine, int block) { return ld_shared_cluster(mine, block); }
#endif

__device__ Int4& int4_at(const int* first) { return *(Int4*)first; }

// Turns a float's bits into a sortable int, and back.
__device__ int sortable(int bits) { return bits < 0 ? LOWEST - bits : bits; }

struct Slice {
  int first, size, longest;
};

// This block's share of n items.
__device__ Slice slice_of(int n) {
  int longest = (n + 4 * CLUSTER - 1u) / (4 * CLUSTER) * 4;
  int first = blockIdx.x % CLUSTER * longest;
  return {first, min(max(n - first, 0), longest), longest};
}

// The sum over this lane and the lower ones.
__device__ unsigned scan_lanes(unsigned x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    unsigned lower = __shfl_up_sync(FULL_MASK, x, step);
    if (threadIdx.x % 32 >= step) x += lower;
  }
  return x;
}

struct Sums {
  int before, all;
};

// Sums of what the last lane of each warp holds. Calls with no barrier between them must alternate `buffer`.
__device__ Sums scan_warps(int x, int buffer) {
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (lane == 31) shared->sums[buffer][warp] = x;
  __syncthreads();
  int sum = lane < THREADS / 32 ? shared->sums[buffer][lane] : 0;
  return {__reduce_add_sync(FULL_MASK, lane < warp ? sum : 0), __reduce_add_sync(FULL_MASK, sum)};
}

// Sums of what each block of the cluster holds. A kernel may use each `buffer` once.
__device__ Sums scan_blocks(int x, int buffer) {
  if (CLUSTER == 1) return {0, x};
  int lane = threadIdx.x % 32;
  if (threadIdx.x == 0) shared->block_sums[buffer] = x;
  sync_cluster();
  int sum = lane < CLUSTER ? read_peer(shared->block_sums + buffer, lane) : 0;
  return {__reduce_add_sync(FULL_MASK, lane < blockIdx.x % CLUSTER ? sum : 0), __reduce_add_sync(FULL_MASK, sum)};
}

struct Threshold {
  int value;
  int wanted, tied;  // The lowest bin that reaches `value` has `tied` items, of which `wanted` are among the best.
};

// The one of 32 bins, summed over BLOCKS blocks, that holds the `wanted`-th item from the top. A warp calls it.
template <int BLOCKS>
__device__ Threshold find_bin(const int* bins, int wanted) {
  const int* bin = bins + 31 - threadIdx.x;
  int count = 0;
#pragma unroll
  for (int block = 0; block < BLOCKS; ++block) count += BLOCKS > 1 ? read_peer(bin, block) : *bin;
  int running = scan_lanes(count);
  int lane = __reduce_add_sync(FULL_MASK, running < wanted);
  return {31 - lane, wanted - int(__shfl_sync(FULL_MASK, running - count, lane)),
          int(__shfl_sync(FULL_MASK, count, lane))};
}

// The worst item that is kept. Of those with its score, lower keys win.
struct Cut {
  int score, key;
  __device__ bool keeps(int its_score, int its_key) const {
    return its_score > score || (its_score == score && its_key <= key);
  }
};

// Radix selects. Each block has n items of its own, and load(i) gives its items i to i + 3.
struct Radix {
  int turn = 0;

  __device__ Radix() { clear(); }

  __device__ void clear() {
    if (threadIdx.x < BINS / 4) int4_at(shared->bins[turn] + 4 * threadIdx.x) = {};
  }

  // A threshold that the k greatest items of BLOCKS blocks reach, and at most `slack` others unless they tie.
  template <int BLOCKS, class Load>
  __device__ Threshold find_threshold(int n, int k, int slack, Load load) {
    Threshold threshold = {LOWEST, k, HIGHEST};
    __syncthreads();
#pragma unroll 1
    for (int open_bits = 32; open_bits > 0 && threshold.wanted + slack < threshold.tied; open_bits -= RADIX_BITS) {
      int shift = max(open_bits - RADIX_BITS, 0);
      int* bins = shared->bins[turn];
      int* coarse = shared->coarse[turn];
      unsigned limit = 1u << (open_bits - shift);
#pragma unroll 1
      for (int i = 4 * threadIdx.x; i < n; i += 4 * THREADS) {
        Int4 items = load(i);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          unsigned bin = (unsigned(items.at[e]) - threshold.value) >> shift;
          if (bin < limit && e < n - i) atomicAdd(bins + bin, 1);
        }
      }
      __syncthreads();
#pragma unroll
      for (int j = 0, i = threadIdx.x; j < BINS / THREADS; ++j, i += THREADS)
        coarse[i / 32] = __reduce_add_sync(FULL_MASK, bins[i]);
      BLOCKS > 1 ? sync_cluster() : __syncthreads();
      turn ^= 1;
      if (threadIdx.x < 32) {  // Reading a peer is slow, so one warp reads 32 coarse bins and then 32 fine ones.
        Threshold rough = find_bin<BLOCKS>(coarse, threshold.wanted);
        Threshold fine = find_bin<BLOCKS>(bins + 32 * rough.value, rough.wanted);
        int4_at(shared->found) = {32 * rough.value + fine.value, fine.wanted, fine.tied};
      }
      clear();
      __syncthreads();
      Int4 found = int4_at(shared->found);
      threshold = {int(threshold.value + (unsigned(found.at[0]) << shift)), found.at[1], found.at[2]};
    }
    return threshold;
  }

  // The cut that keeps the cluster's best k items, of at least as many. Padding has the key -1.
  template <class Scores, class Keys>
  __device__ Cut find_cut(int n, Scores load_scores, Keys load_keys, int k = TOP_K) {
    Threshold threshold = find_threshold<CLUSTER>(n, k, 0, load_scores);
    if (threshold.wanted == threshold.tied) return {threshold.value, HIGHEST};
    auto tie_breakers = [&](int i) {
      Int4 scores = load_scores(i), keys = load_keys(i);
#pragma unroll
      for (int e = 0; e < 4; ++e) keys.at[e] = scores.at[e] == threshold.value ? ~(keys.at[e] & HIGHEST) : LOWEST;
      return keys;
    };
    return {threshold.value, ~find_threshold<CLUSTER>(n, threshold.wanted, 0, tie_breakers).value};
  }

  // A score that somewhat more than TOP_K of the row probably reach. Only speed depends on the guess.
  __device__ int guess_threshold(const int* row, int n) {
    int samples = min(max(n / 128, 1024), CAPACITY);
    float gap = float(n) / samples, share = float(samples) / n;
#pragma unroll 1
    for (int first = threadIdx.x; first < samples; first += 1024) {
      int sampled[1024 / THREADS];
#pragma unroll
      for (int j = 0; j < 1024 / THREADS; ++j) sampled[j] = row[min(int((first + j * THREADS) * gap), n - 1)];
#pragma unroll
      for (int j = 0; j < 1024 / THREADS; ++j) shared->scores[first + j * THREADS] = sampled[j];
    }
    float mean = TOP_K * share;  // Of the samples that belong to the best. The margin is over three deviations.
    int rank = fminf(mean + 3 * sqrtf(mean) + 5, 0.7f * CAPACITY * CLUSTER * share + 1);
    return find_threshold<1>(samples, rank, rank / 8, [](int i) { return int4_at(shared->scores + i); }).value;
  }
};

// Calls emit(place, values[i], i) for each i < n with keep(values[i], i), places counting up with i. Returns how
// many there are, but gives up once they exceed CAPACITY. `values` is aligned and padded to 16 bytes.
template <int LOADS, class Keep, class Emit>
__device__ int compact(const int* values, int n, Keep keep, Emit emit) {
  constexpr int TILE = THREADS * 4 * LOADS;
  int first = threadIdx.x / 32 * (128 * LOADS) + threadIdx.x % 32 * 4;
  int count = 0;
  Int4 next[LOADS] = {};
  auto load = [&](int start) {
#pragma unroll
    for (int j = 0; j < LOADS; ++j)
      if (start + 128 * j < n) next[j] = int4_at(values + start + 128 * j);
  };
  load(first);
#pragma unroll 1
  for (int tile = 0; tile * TILE < n; ++tile, first += TILE) {
    Int4 held[LOADS];
    unsigned kept[LOADS], mine = 0;  // `mine` has a byte for each load, so one scan serves them all.
#pragma unroll
    for (int j = 0; j < LOADS; ++j) {
      int i = first + 128 * j;
      held[j] = next[j];
      kept[j] = 0;
#pragma unroll
      for (int e = 0; e < 4; ++e)
        if (keep(held[j].at[e], i + e)) kept[j] |= 1 << e;
      kept[j] &= 15 >> min(max(i + 4 - n, 0), 4);
      mine += __popc(kept[j]) << 8 * j;
    }
    load(first + TILE);
    unsigned running = scan_lanes(mine);
    unsigned in_warp = __shfl_sync(FULL_MASK, running, 31);
    Sums sums = scan_warps(__dp4a(in_warp, 0x01010101u, 0u), tile % 2);
    int start = count + sums.before;
    count += sums.all;
    if (count > CAPACITY) break;
#pragma unroll
    for (int j = 0; j < LOADS; start += in_warp >> 8 * j++ & 255) {
      int place = start + ((running - mine) >> 8 * j & 255);
#pragma unroll
      for (int e = 0; e < 4; ++e)
        if (kept[j] >> e & 1) emit(place++, held[j].at[e], first + 128 * j + e);
    }
  }
  __syncthreads();
  return count;
}

// Calls write(place, score, translate(key)) for the cluster's shortlisted items that pass the cut.
// Returns their number.
template <class Translate, class Write>
__device__ int write_kept(int listed, Cut cut, Translate translate, Write write) {
  if (cut.key != HIGHEST) {  // Ties are rare, so the losers are struck out here and the pass below ignores keys.
#pragma unroll 1
    for (int i = threadIdx.x; i < listed; i += THREADS)
      if (!cut.keeps(shared->scores[i], shared->keys[i])) shared->scores[i] = LOWEST;
    __syncthreads();
  }
  auto keep = [threshold = max(cut.score, LOWEST + 1)](int score, int) { return score >= threshold; };
  constexpr int LOADS = (CLUSTER > 1 ? 1536 : 1024) / THREADS;  // One tile usually covers the shortlist.
  int count = compact<LOADS>(shared->scores, listed, keep, [](int place, int, int i) { shared->chosen[place] = i; });
  constexpr int EACH = (TOP_K + THREADS - 1) / THREADS;
  int scores[EACH], translated[EACH];
#pragma unroll
  for (int j = 0, i = threadIdx.x; j < EACH; ++j, i += THREADS)
    if (i < count) {
      scores[j] = shared->scores[shared->chosen[i]];
      translated[j] = translate(shared->keys[shared->chosen[i]]);
    }
  Sums sums = scan_blocks(count, 1);
#pragma unroll
  for (int j = 0, i = threadIdx.x; j < EACH; ++j, i += THREADS)
    if (i < count) write(sums.before + i, scores[j], translated[j]);
  if (CLUSTER > 1) sync_cluster();  // A block's shared memory must outlive its peers' reads.
  return sums.all;
}

// The same for the best TOP_K of a row of n scores.
template <class Translate, class Write>
__device__ int write_best(const int* row, int n, Translate translate, Write write) {
  Radix radix;
  Slice slice = slice_of(n);
  const int* mine = row + slice.first;
  auto scores = [&](int i) { return int4_at(mine + i); };
  auto keys = [&](int i) {
    i += slice.first;
    return Int4{i, i + 1, i + 2, i + 3};
  };
  int listed = slice.size;
  if (slice.longest <= CAPACITY) {
    Int4 loaded[CAPACITY / 4 / THREADS];
#pragma unroll
    for (int j = 0, i = 4 * threadIdx.x; j < CAPACITY / 4 / THREADS; ++j, i += 4 * THREADS)
      if (i < listed) loaded[j] = scores(i);
#pragma unroll
    for (int j = 0, i = 4 * threadIdx.x; j < CAPACITY / 4 / THREADS; ++j, i += 4 * THREADS)
      if (i < listed) {
        int4_at(shared->scores + i) = loaded[j];
        int4_at(shared->keys + i) = keys(i);
      }
    __syncthreads();
  } else {
    auto list = [&](int at, int score, int i) {
      shared->scores[at] = score;
      shared->keys[at] = slice.first + i;
    };
    int threshold = radix.guess_threshold(row, n);
    listed = compact<4>(mine, slice.size, [&](int score, int) { return score >= threshold; }, list);
    if (scan_blocks(listed > CAPACITY ? -CLUSTER * CAPACITY : listed, 0).all < TOP_K) {
      Cut cut = radix.find_cut(slice.size, scores, keys);
      listed = compact<1>(mine, slice.size, [&](int score, int i) { return cut.keeps(score, slice.first + i); }, list);
    }
  }
  auto listed_scores = [](int i) { return int4_at(shared->scores + i); };
  auto listed_keys = [](int i) { return int4_at(shared->keys + i); };
  Cut cut = n > TOP_K ? radix.find_cut(listed, listed_scores, listed_keys) : Cut{LOWEST, HIGHEST};
  return write_kept(listed, cut, translate, write);
}

// Calls fill(i) for each i from `first` to TOP_K, somewhere in the cluster.
template <class Fill>
__device__ void fill_from(int first, Fill fill) {
#pragma unroll 1
  for (int i = first + blockIdx.x % CLUSTER * THREADS + threadIdx.x; i < TOP_K; i += CLUSTER * THREADS) fill(i);
}

__device__ int cache_row(const int* table, unsigned key) { return table[key / PAGE] * PAGE + key % PAGE; }

#if CLUSTER > 1
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) __cluster_dims__(CLUSTER, 1, 1)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
#endif

// The results go to the rows from `first` on of a `Selection` that has `total` rows, and wrap round.
KERNEL index_select(const int* scores, const int* visible, const int* slots, const int* page_table, int* cache_rows,
                    int* counts, int group, int pages, int first, int total) {
  griddepcontrol_launch_dependents();
  unsigned row = blockIdx.x / CLUSTER, out_row = (first + row) % total;
  int n = visible[row], *out = cache_rows + size_t(out_row) * TOP_K;
  const int* table = page_table + size_t(slots[row / group]) * pages;
  auto translate = [&](int key) { return cache_row(table, key); };
  griddepcontrol_wait();
  if (n > TOP_K)
    write_best(scores + size_t(row) * pages * PAGE, n, translate,
               [&](int place, int, int target_row) { out[place] = target_row; });
  else
    fill_from(0, [&](int i) { out[i] = i < n ? translate(i) : 0; });
  if (threadIdx.x == 0) counts[out_row] = min(n, TOP_K);
}

// Writes this rank's best TOP_K scores and their positions, for other ranks. Clusters past `rows` write padding.
KERNEL index_candidates(const int* scores, const int* visible, int* candidates, int rows, int width, int shard,
                        int shards) {
  griddepcontrol_launch_dependents();
  size_t row = blockIdx.x / CLUSTER;
  int n = row < rows ? visible[row] : 0;
  int* bits = candidates + row * 2 * TOP_K;
  int* positions = bits + TOP_K;
  auto write = [&](int place, int score, int position) {
    bits[place] = sortable(score);
    positions[place] = position;
  };
  griddepcontrol_wait();
  int count = n ? write_best(scores + row * width, n, [&](int key) { return key * shards + shard; }, write) : 0;
  fill_from(count, [&](int i) {
    bits[i] = 0xff800000;  // -inf
    positions[i] = -1;
  });
}

// One row of all ranks' candidates, [shards, rows, 2, TOP_K], laid end to end.
struct Candidates {
  const int* first;
  size_t shard_stride;

  __device__ Candidates(const int* candidates, int row = blockIdx.x / CLUSTER, int rows = gridDim.x / CLUSTER)
      : first(candidates + size_t(row) * 2 * TOP_K), shard_stride(size_t(rows) * 2 * TOP_K) {}

  __device__ const int* at(unsigned i) const { return first + i / TOP_K * shard_stride + i % TOP_K; }
  __device__ Int4 positions(int i) const { return int4_at(at(i) + TOP_K); }
  __device__ Int4 scores(int i) const {
    Int4 bits = int4_at(at(i));
    return {sortable(bits.at[0]), sortable(bits.at[1]), sortable(bits.at[2]), sortable(bits.at[3])};
  }

  // Make this block's slice of one rank's candidates its shortlist. Returns its length.
  __device__ int shortlist(int shard) const {
    Slice own = slice_of(TOP_K);
    for (int i = threadIdx.x; i < own.size; i += THREADS) {
      const int* candidate = at(shard * TOP_K + own.first + i);
      int score = sortable(*candidate), position = candidate[TOP_K];
      shared->scores[i] = position < 0 ? LOWEST : score;
      shared->keys[i] = position;
    }
    return own.size;
  }

  __device__ Cut find_cut(int shards) const {
    Slice all = slice_of(shards * TOP_K);
    return Radix().find_cut(
        all.size, [&](int i) { return scores(all.first + i); }, [&](int i) { return positions(all.first + i); });
  }
};

// Write one row of a `Selection`: the cache rows of the shortlisted positions that pass the cut.
__device__ int write_selection(int listed, Cut cut, const int* table, int shards, int* out) {
  auto translate = [&](unsigned position) { return cache_row(table, position / shards); };
  return write_kept(listed, cut, translate, [&](int place, int, int target_row) { out[place] = target_row; });
}

// Selects this rank's part of the best TOP_K of all ranks' candidates.
// They come in shares of the rows, as `join_shares` in ops/indexer.py describes.
KERNEL index_merge(const int* candidates, const int* slots, const int* page_table, int* cache_rows, int* counts,
                   int group, int pages, int shard, int shards, int share_rows) {
  griddepcontrol_launch_dependents();
  int start = blockIdx.x / CLUSTER / share_rows * share_rows;
  int last_start = gridDim.x / CLUSTER - share_rows;
  Candidates all(candidates, start * shards + blockIdx.x / CLUSTER - min(start, last_start), share_rows);
  griddepcontrol_wait();
  size_t row = blockIdx.x / CLUSTER;
  int count = 0, *out = cache_rows + row * TOP_K;
  const int* table = page_table + size_t(slots[unsigned(row) / group]) * pages;
  if (all.positions(shard * TOP_K).at[0] >= 0) {
    int listed = all.shortlist(shard);
    count = write_selection(listed, all.find_cut(shards), table, shards, out);
  }
  fill_from(count, [&](int i) { out[i] = 0; });
  if (threadIdx.x == 0) counts[row] = count;
}

// Counts how many of each rank's candidates are among the best TOP_K of all: quotas [shards, rows].
KERNEL index_quotas(const int* candidates, int* quotas, int shards) {
  int* kept = shared->keys;  // For each rank, in this block's slice.
  if (threadIdx.x < shards) kept[threadIdx.x] = 0;
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  Candidates all(candidates);
  Cut cut = all.find_cut(shards);
  Slice slice = slice_of(shards * TOP_K);
  for (int i = slice.first + 4 * threadIdx.x; i < slice.first + slice.size; i += 4 * THREADS) {
    Int4 scores = all.scores(i), positions = all.positions(i);
    int count = 0;
#pragma unroll
    for (int e = 0; e < 4; ++e) count += positions.at[e] >= 0 && cut.keeps(scores.at[e], positions.at[e]);
    if (count) atomicAdd(kept + i / TOP_K, count);
  }
  sync_cluster();
  if (blockIdx.x % CLUSTER == 0 && threadIdx.x < shards) {
    int quota = 0;
#pragma unroll
    for (int block = 0; block < CLUSTER; ++block)
      quota += CLUSTER > 1 ? read_peer(kept + threadIdx.x, block) : kept[threadIdx.x];
    quotas[threadIdx.x * (gridDim.x / CLUSTER) + blockIdx.x / CLUSTER] = quota;
  }
  if (CLUSTER > 1) sync_cluster();  // A block's shared memory must outlive its peers' reads.
}

// Selects the best `quotas[row]` of this rank's own candidates.
KERNEL index_keep(const int* candidates, const int* quotas, const int* slots, const int* page_table, int* cache_rows,
                  int* counts, int group, int pages, int shards) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  size_t row = blockIdx.x / CLUSTER;
  int quota = quotas[row], count = 0, *out = cache_rows + row * TOP_K;
  const int* table = page_table + size_t(slots[unsigned(row) / group]) * pages;
  int listed = Candidates(candidates).shortlist(0);
  if (quota > 0) {
    Cut cut = Radix().find_cut(
        listed, [](int i) { return int4_at(shared->scores + i); }, [](int i) { return int4_at(shared->keys + i); },
        quota);
    count = write_selection(listed, cut, table, shards, out);
  }
  fill_from(count, [&](int i) { out[i] = 0; });
  if (threadIdx.x == 0) counts[row] = count;
}
