// The exact top-k of the indexer's scores: one block a row, results in rising position, ties to the lower position.
// It is CUDA C++ because a radix select lives on atomics in shared memory, which Triton does not offer.
// The host defines TOP_K, PAGE, THREADS and SHARED_BYTES. Scores are ints that order as their floats do.

constexpr int BINS = 2048, ROOM = 8192, SAMPLES = 4096;
constexpr int HIGHEST = 0x7fffffff, LOWEST = -HIGHEST - 1;
constexpr unsigned WARP = 0xffffffff;

struct alignas(16) Shared {
  int scores[ROOM], keys[ROOM];  // The shortlist, in rising order of key.
  int bins[BINS];                // All zero between rounds.
  int sums[2][32], found[4];
  int chosen[TOP_K];  // Places in the shortlist.
};
static_assert(sizeof(Shared) <= SHARED_BYTES && 2 * TOP_K <= ROOM);
extern __shared__ Shared shared[];

// Turns a float's bits into a sortable int, and back.
__device__ int sortable(int bits) { return bits < 0 ? LOWEST - bits : bits; }

__device__ void begin() {
  asm("griddepcontrol.launch_dependents;");
  for (int i = threadIdx.x; i < BINS; i += THREADS) shared->bins[i] = 0;
}

__device__ void wait() { asm("griddepcontrol.wait;" ::: "memory"); }

// The sum over this lane and the lower ones.
__device__ unsigned scan_lanes(unsigned x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    unsigned lower = __shfl_up_sync(WARP, x, step);
    if (threadIdx.x % 32 >= step) x += lower;
  }
  return x;
}

struct Sums {
  int before, all;
};

// Sums of what the last lane of each warp holds. Calls with no barrier between them must alternate `side`.
__device__ Sums scan_warps(int x, int side) {
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (lane == 31) shared->sums[side][warp] = x;
  __syncthreads();
  int sum = lane < THREADS / 32 ? shared->sums[side][lane] : 0;
  return {__reduce_add_sync(WARP, lane < warp ? sum : 0), __reduce_add_sync(WARP, sum)};
}

struct Floor {
  int value, wanted, tied;  // If wanted < tied, only that many of the `tied` items at `value` fit.
};

// A floor under the k greatest of value(0) to value(n - 1), found 11 bits a round.
template <class Value>
__device__ Floor find_floor(int n, int k, Value value) {
  constexpr int EACH = BINS / THREADS;
  Floor floor = {LOWEST, k, n};
  __syncthreads();
#pragma unroll 1
  for (int open = 32; open > 0 && floor.wanted < floor.tied; open -= 11) {
    int shift = max(open - 11, 0);
    unsigned bins = 1u << (open - shift);
#pragma unroll 1
    for (int i = threadIdx.x; i < n; i += 4 * THREADS) {
      unsigned bin[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        bin[j] = i + j * THREADS < n ? (unsigned(value(i + j * THREADS)) - floor.value) >> shift : bins;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (bin[j] < bins) atomicAdd(shared->bins + bin[j], 1);
    }
    __syncthreads();
    int top = BINS - 1 - threadIdx.x * EACH, counts[EACH], mine = 0;
#pragma unroll
    for (int j = 0; j < EACH; ++j) {
      mine += counts[j] = shared->bins[top - j];
      shared->bins[top - j] = 0;
    }
    int running = scan_lanes(mine);
    int wanted = floor.wanted - (scan_warps(running, 0).before + running - mine);
#pragma unroll
    for (int j = 0; j < EACH; wanted -= counts[j++])
      if (0 < wanted && wanted <= counts[j]) *(int4*)shared->found = {top - j, wanted, counts[j], 0};
    __syncthreads();
    int4 found = *(int4*)shared->found;
    floor = {int(floor.value + (unsigned(found.x) << shift)), found.y, found.z};
  }
  return floor;
}

struct Cut {
  int score, key;
  __device__ bool keeps(int its_score, int its_key) const {
    return its_score > score || (its_score == score && its_key <= key);
  }
};

// The cut that keeps the best TOP_K of n items, or all of them if there are no more.
template <class Score, class Key>
__device__ Cut find_cut(int n, Score score, Key key) {
  Floor floor = find_floor(n, TOP_K, score);
  if (floor.wanted >= floor.tied) return {floor.value, HIGHEST};
  auto earliness = [&](int i) { return score(i) == floor.value ? ~key(i) : LOWEST; };
  return {floor.value, ~find_floor(n, floor.wanted, earliness).value};
}

// Calls emit(place, values[i], i) for each i < n with keep(values[i], i), places counting up with i. Returns how
// many there are, but gives up once they exceed ROOM. `values` is aligned and padded to 16 bytes.
template <int LOADS, class Keep, class Emit>
__device__ int compact(const int* values, int n, Keep keep, Emit emit) {
  constexpr int TILE = THREADS * 4 * LOADS;
  int first = threadIdx.x / 32 * (128 * LOADS) + threadIdx.x % 32 * 4, count = 0;
  int4 next[LOADS] = {};
  auto load = [&](int start) {
#pragma unroll
    for (int j = 0; j < LOADS; ++j)
      if (start + 128 * j < n) next[j] = *(const int4*)(values + start + 128 * j);
  };
  load(first);
#pragma unroll 1
  for (int tile = 0; tile * TILE < n; ++tile, first += TILE) {
    int value[LOADS][4];
    unsigned kept[LOADS], mine = 0;  // `mine` has a byte for each load, so one scan serves them all.
#pragma unroll
    for (int j = 0; j < LOADS; ++j) {
      int i = first + 128 * j;
      value[j][0] = next[j].x, value[j][1] = next[j].y, value[j][2] = next[j].z, value[j][3] = next[j].w;
      kept[j] = 0;
#pragma unroll
      for (int e = 0; e < 4; ++e)
        if (keep(value[j][e], i + e)) kept[j] |= 1 << e;
      kept[j] &= 15 >> min(max(i + 4 - n, 0), 4);
      mine += __popc(kept[j]) << 8 * j;
    }
    load(first + TILE);
    unsigned running = scan_lanes(mine), in_warp = __shfl_sync(WARP, running, 31);
    Sums sums = scan_warps(__dp4a(in_warp, 0x01010101u, 0u), tile % 2);
    int start = count + sums.before;
    if ((count += sums.all) > ROOM) break;
#pragma unroll
    for (int j = 0; j < LOADS; start += in_warp >> 8 * j++ & 255) {
      int place = start + ((running - mine) >> 8 * j & 255);
#pragma unroll
      for (int e = 0; e < 4; ++e)
        if (kept[j] >> e & 1) emit(place++, value[j][e], first + 128 * j + e);
    }
  }
  __syncthreads();
  return count;
}

// A score that, by an even sample, somewhat more than TOP_K of the row reach. Only speed depends on the guess.
__device__ int guess_floor(const int* row, int n) {
  if (n <= ROOM) return LOWEST;
  constexpr int RUNS = SAMPLES / 4;
#pragma unroll
  for (int i = 0; i < RUNS; i += THREADS)
    ((int4*)shared->scores)[i + threadIdx.x] = ((const int4*)row)[(i + threadIdx.x) * (n / 4ull) / RUNS];
  float gap = float(n) / RUNS;  // Neighbours score alike, so the margin treats a run as one sample.
  float aim = fminf(TOP_K + 3 * sqrtf(TOP_K * gap) + 4 * gap, 0.625f * ROOM);
  return find_floor(SAMPLES, max(int(aim * SAMPLES / n), 1), [](int i) { return shared->scores[i]; }).value;
}

// Fills `chosen` with the shortlist's items that pass the cut, and returns their number.
__device__ int choose(int listed, Cut cut) {
  auto keep = [&](int score, int i) { return shared->keys[i] >= 0 && cut.keeps(score, shared->keys[i]); };
  return compact<1>(shared->scores, listed, keep, [](int place, int, int i) { shared->chosen[place] = i; });
}

// Chooses the best of a row. One pass over it usually gives a shortlist that holds them all.
__device__ int choose_best(const int* row, int n) {
  auto list = [](int place, int score, int key) { shared->scores[place] = score, shared->keys[place] = key; };
  int floor = guess_floor(row, n);
  int listed = compact<4>(row, n, [&](int score, int) { return score >= floor; }, list);
  if (listed < min(n, TOP_K) || listed > ROOM) {
    Cut cut = find_cut(n, [&](int i) { return row[i]; }, [](int i) { return i; });
    listed = compact<1>(row, n, [&](int score, int i) { return cut.keeps(score, i); }, list);
  }
  Cut cut = find_cut(listed, [](int i) { return shared->scores[i]; }, [](int i) { return shared->keys[i]; });
  return choose(listed, cut);
}

// Writes this row of a Selection, whose i-th entry is this rank's key(i)-th key.
template <class Key>
__device__ void write_selection(const int* table, int* cache_rows, int* counts, int count, Key key) {
  cache_rows += (long long)blockIdx.x * TOP_K;
  constexpr int EACH = (TOP_K + THREADS - 1) / THREADS;
  int found[EACH] = {};
#pragma unroll
  for (unsigned j = 0, i = threadIdx.x; j < EACH; ++j, i += THREADS)
    if (i < count) found[j] = table[unsigned(key(i)) / PAGE] * PAGE + unsigned(key(i)) % PAGE;
#pragma unroll
  for (unsigned j = 0, i = threadIdx.x; j < EACH; ++j, i += THREADS)
    if (i < TOP_K) cache_rows[i] = found[j];
  if (threadIdx.x == 0) counts[blockIdx.x] = count;
}

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)

// `index_query` waits before it releases, so the two kernels that follow it can read the batch ahead of `wait`.
KERNEL index_select(const int* scores, const int* visible, const int* slots, const int* page_table, int* cache_rows,
                    int* counts, int group, int pages) {
  begin();
  int n = visible[blockIdx.x];
  const int* table = page_table + (long long)slots[blockIdx.x / group] * pages;
  wait();
  if (n <= TOP_K) return write_selection(table, cache_rows, counts, n, [](int i) { return i; });
  int count = choose_best(scores + (long long)blockIdx.x * pages * PAGE, n);
  write_selection(table, cache_rows, counts, count, [](int i) { return shared->keys[shared->chosen[i]]; });
}

KERNEL index_candidates(const int* scores, const int* visible, int* candidates, int pages, int shard, int shards) {
  begin();
  int n = visible[blockIdx.x];
  wait();
  int count = n ? choose_best(scores + (long long)blockIdx.x * pages * PAGE, n) : 0;
  candidates += (long long)blockIdx.x * 2 * TOP_K;
  for (int i = threadIdx.x; i < TOP_K; i += THREADS) {
    candidates[i] = i < count ? sortable(shared->scores[shared->chosen[i]]) : int(0xff800000);  // -inf
    candidates[TOP_K + i] = i < count ? shared->keys[shared->chosen[i]] * shards + shard : -1;
  }
}

KERNEL index_merge(const int* candidates, const int* slots, const int* page_table, int* cache_rows, int* counts,
                   int group, int pages, int shard, int shards) {
  begin();
  wait();
  const int* table = page_table + (long long)slots[blockIdx.x / group] * pages;
  long long rows = gridDim.x;
  auto at = [&](unsigned i) { return candidates + (i / TOP_K * rows + blockIdx.x) * 2 * TOP_K + i % TOP_K; };
  auto score = [&](int i) { return sortable(*at(i)); };
  int own = shard * TOP_K, count = 0;
  if (at(own)[TOP_K] >= 0) {
    for (int i = threadIdx.x; i < TOP_K; i += THREADS)
      shared->scores[i] = score(own + i), shared->keys[i] = at(own + i)[TOP_K];
    count = choose(TOP_K, find_cut(shards * TOP_K, score, [&](int i) { return at(i)[TOP_K] & HIGHEST; }));
  }
  write_selection(table, cache_rows, counts, count, [&](int i) { return shared->keys[shared->chosen[i]] / shards; });
}
