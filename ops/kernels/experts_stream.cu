// Both GEMMs of block-FP8 experts for up to 8 rows, whose time is that of reading the weights. The host defines BLOCKS,
// HIDDEN, WIDTH, SLOTS, EXPERTS, SHARED_EXPERTS, LATE_EXPERTS, STAGES and CLAMPED.
//
// There is a persistent block on each multiprocessor. Every visited expert multiplies all rows, which costs no more
// than one would. A gate task makes 8 channels of SiLU(gate) * up, and a down task 128 output channels. A block knows
// all of its tasks at the start, so its reads never pause: each of two consumer warpgroups keeps STAGES tiles of
// weights in flight, from its first gate task to its last down task.
//
// Gate tasks are dealt out in turn, so the experts finish one after another. A block then takes a range of the early
// experts' down tasks, and a range of the late ones'. Its other 4 warps fetch and quantise the inputs of those ranges
// beforehand. They wait for other blocks, which cannot deadlock, since all blocks run at once and no gate task waits.
//
// Before it waits, it reads the shared experts' gate and up weights into L2.

#include "ptx.cu"

constexpr int BLOCK = 128;  // Channels that share a scale, and the depth of a tile.
constexpr int ROWS = 8;
constexpr int TILE_BYTES = 64 * BLOCK;
constexpr int CONSUMERS = 8, QUANTIZERS = 4;  // Warps.
constexpr int HIDDEN_BLOCKS = HIDDEN / BLOCK, WIDTH_BLOCKS = WIDTH / BLOCK;
constexpr int GATE_TASKS = WIDTH / 8, DOWN_TASKS = HIDDEN_BLOCKS;  // Of one expert.
constexpr int GATE_STEPS = HIDDEN_BLOCKS / CONSUMERS;  // A gate task's depth is split among the consumers.
constexpr int MAX_VISITS = ROWS * SLOTS, EXPERT_WORDS = (EXPERTS + 31) / 32;
constexpr int SUM_BARRIER = 1;
constexpr int SUM_THREADS = 32 * (CONSUMERS + 1);
constexpr int WARPGROUP_BARRIERS = 2;

// An operand is BLOCK channels of all rows, in FP8. Those of the inputs come first, then those of each quantiser.
constexpr int OPERANDS = HIDDEN_BLOCKS + QUANTIZERS * WIDTH_BLOCKS;
__device__ int inner_operand(int quantizer, int block) { return HIDDEN_BLOCKS + quantizer * WIDTH_BLOCKS + block; }

struct alignas(16) Fragment {  // A lane's part of 16 channels by 8 rows, as the `total` of `mma_m16n8k16`.
  float x[4];
};

struct Shared {
  char tiles[2][STAGES][TILE_BYTES];
  char codes[OPERANDS][ROWS * BLOCK];
  float scales[OPERANDS][ROWS];  // The quantisers' include the visits' shares.
  Fragment partial_sums[2][CONSUMERS][32];
  float tile_scales[CONSUMERS][2][32][2];  // For each of 32 steps, and the 32 after them.
  Mbarrier full[2][STAGES], quantized[QUANTIZERS];
  unsigned visited[EXPERT_WORDS];  // A bit for each expert.
  int experts[MAX_VISITS];         // The visited ones, from the highest id down. Tasks refer to places in this list.
  short visits[MAX_VISITS][ROWS];  // Each row's visit to each of them, or -1.
  float shares[MAX_VISITS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == 32 * (CONSUMERS + QUANTIZERS) && MAX_VISITS <= THREADS);
static_assert(HIDDEN_BLOCKS % CONSUMERS == 0 && WIDTH % BLOCK == 0 && EXPERT_WORDS <= 32 &&
              3 * MAX_VISITS <= 2 * BLOCKS);
extern __shared__ __align__(1024) Shared shared[];

struct Arguments {
  const TensorMap &gate_up, &down;
  const float* gate_up_scales;      // [EXPERTS, 2 * WIDTH_BLOCKS, HIDDEN_BLOCKS]
  const float* down_scales;         // [EXPERTS, HIDDEN_BLOCKS, WIDTH_BLOCKS]
  const char* codes;                // [rows, HIDDEN]
  const float* scales;              // [HIDDEN_BLOCKS, rows]
  int* finished;                    // [visits], from zero: the gate tasks that each listed expert has finished
  unsigned short* inner;            // [visits, WIDTH], bfloat16
  unsigned short* out;              // [visits, HIDDEN], bfloat16
  int rows;
  float limit;
};

struct Range {  // Down tasks, numbered through all listed experts. With so many blocks, they belong to two at most.
  int begin, end;
  __device__ int size() const { return end - begin; }
};

// This block's tasks.
struct Schedule {
  int gate_tasks;
  Range early, late;

  __device__ explicit Schedule(int experts) {
    const int block = blockIdx.x;
    const int with_one_more = experts * GATE_TASKS % BLOCKS;
    gate_tasks = experts * GATE_TASKS / BLOCKS + (block < with_one_more);

    // A block with one more gate task gets `relief` fewer early down tasks, which hold about as many bytes.
    const int late_tasks = min(LATE_EXPERTS, (experts + 1) / 2) * DOWN_TASKS;
    const int early_tasks = experts * DOWN_TASKS - late_tasks;
    const int relief = min(GATE_STEPS / WIDTH_BLOCKS, early_tasks / BLOCKS);
    auto early_start = [&](int b) {
      return b * (early_tasks + with_one_more * relief) / BLOCKS - min(b, with_one_more) * relief;
    };
    auto late_start = [&](int b) { return early_tasks + b * late_tasks / BLOCKS; };
    early = {early_start(block), early_start(block + 1)};
    late = {late_start(block), late_start(block + 1)};
  }

  __device__ int down_tasks() const { return early.size() + late.size(); }
  __device__ int gate_task(int i) const { return blockIdx.x + i * BLOCKS; }
  __device__ int down_task(int i) const { return i < early.size() ? early.begin + i : late.begin + i - early.size(); }

  // Each range's first expert and its second have a quantiser each.
  __device__ int quantizer_of(int i) const {
    const bool is_late = i >= early.size();
    return 2 * is_late + down_task(i) / DOWN_TASKS - (is_late ? late.begin : early.begin) / DOWN_TASKS;
  }
  __device__ int expert_of(int quantizer) const {  // -1 if it has none.
    const Range range = quantizer < 2 ? early : late;
    const int expert = range.begin / DOWN_TASKS + quantizer % 2;
    return range.size() > 0 && expert * DOWN_TASKS < range.end ? expert : -1;
  }
};

__device__ unsigned short to_bfloat16(float x) { return cvt_bf16x2(x, 0); }

// Indexing an array would move it from registers to memory.
__device__ float one_of(int which, float a, float b, float c, float d) {
  return which & 2 ? (which & 1 ? d : c) : (which & 1 ? b : a);
}

// A tile of weights, at its coordinates in a tensor map. Each warp of a warpgroup has 16 of its rows: in a gate task,
// the same 8 channels of the gate and the up projection, at a depth of its own.
struct Tile {
  const TensorMap* map;  // Null past a warpgroup's last tile.
  int row, matrix, block;
  const float *upper_scale, *lower_scale;  // Of this warp's first 8 rows, and its last.
};

// A step multiplies one tile. A warpgroup's steps are numbered through its gate tasks and then its down tasks. Lanes
// look up the tiles of 32 steps at once, which keeps that work out of the steps.
struct Consumer {
  const Arguments& arguments;
  const Schedule schedule;
  const int warp = __shfl_sync(FULL_MASK, threadIdx.x / 32, 0);
  const int warpgroup = warp / 4;
  const int lane = threadIdx.x % 32;
  const unsigned long long policy = createpolicy_evict_first();
  unsigned step = 0;
  Tile refill;  // What this lane's step will fetch into the stage that it frees.

  __device__ __forceinline__ Tile tile_of(unsigned number) const {
    const unsigned gate_steps = schedule.gate_tasks * GATE_STEPS;
    const unsigned down_step = number - gate_steps;
    if (number < gate_steps) {
      const unsigned task = schedule.gate_task(number / GATE_STEPS);
      const unsigned row = task % GATE_TASKS * 8;
      const unsigned block = number % GATE_STEPS * CONSUMERS + warp;
      const int matrix = 2 * shared->experts[task / GATE_TASKS];
      const float* scale = arguments.gate_up_scales + (matrix * WIDTH_BLOCKS + row / BLOCK) * HIDDEN_BLOCKS + block;
      return {&arguments.gate_up, int(row), matrix, int(block), scale, scale + WIDTH_BLOCKS * HIDDEN_BLOCKS};
    }
    if (down_step >= schedule.down_tasks() * WIDTH_BLOCKS) return {};
    const unsigned task = schedule.down_task(down_step / WIDTH_BLOCKS);
    const unsigned row = task % DOWN_TASKS * BLOCK + 16 * warp;
    const unsigned block = down_step % WIDTH_BLOCKS;
    const int matrix = shared->experts[task / DOWN_TASKS];
    const float* scale = arguments.down_scales + (matrix * HIDDEN_BLOCKS + row / BLOCK) * WIDTH_BLOCKS + block;
    return {&arguments.down, int(row), matrix, int(block), scale, scale};
  }

  __device__ __forceinline__ void fetch_scales(const Tile& tile, int buffer) const {
    if (!tile.map) return;
    float* scales = shared->tile_scales[warp][buffer][lane];
    cp_async_ca<4>(shared_address(scales), tile.upper_scale);
    cp_async_ca<4>(shared_address(scales + 1), tile.lower_scale);
  }

  // The first warp fetches for all four.
  __device__ __forceinline__ void fetch(const Tile& tile, int stage) const {
    if (warp % 4 != 0 || !tile.map) return;
    Mbarrier& barrier = shared->full[warpgroup][stage];
    mbarrier_arrive_expect_tx(barrier, TILE_BYTES);
    cp_async_bulk_tensor_4d(shared->tiles[warpgroup][stage], *tile.map, 0, tile.row, tile.matrix, tile.block, barrier,
                            policy);
  }

  __device__ void sync_warpgroup() const { bar_sync<128>(WARPGROUP_BARRIERS + warpgroup); }

  // Fill the stages, and copy the blocks of the inputs that this warp's rows will meet.
  __device__ __forceinline__ void start() {
    const int row = min(lane / 4, arguments.rows - 1);
    const Tile first = tile_of(lane);
    if (lane < STAGES) fetch(first, lane);
    __syncwarp();
    fetch_scales(first, 0);
#pragma unroll 1
    for (int block = warp; block < HIDDEN_BLOCKS; block += CONSUMERS) {
#pragma unroll
      for (int chunk = lane % 4 * 2; chunk < lane % 4 * 2 + 2; ++chunk) {
        const char* source = arguments.codes + row * HIDDEN + block * BLOCK + 16 * chunk;
        cp_async<16>(shared_address(shared->codes[block] + swizzled(lane / 4, chunk)), source, row == lane / 4);
      }
      if (lane % 4 == 0)
        cp_async_ca<4>(shared_address(&shared->scales[block][lane / 4]),
                       arguments.scales + block * arguments.rows + row);
    }
    cp_async_wait_all();
    fence_proxy_async();
    sync_warpgroup();
  }

  // Add the next tile times an operand to `total`, and refill its stage. In a gate task the four warps have four
  // neighbouring operands. They go side by side into one GEMM, of which each warp keeps its own 8 columns.
  template <bool GATE>
  __device__ __forceinline__ void multiply(int operand, Fragment& total) {
    if (step % 32 == 0) {
      refill = tile_of(step + STAGES + lane);
      cp_async_wait_all();
      __syncwarp();
      fetch_scales(tile_of(step + 32 + lane), (step / 32 + 1) % 2);
    }
    const int stage = step % STAGES;
    const unsigned long long a = wgmma_descriptor(shared_address(shared->tiles[warpgroup][stage]));
    const unsigned long long b = wgmma_descriptor(shared_address(shared->codes[GATE ? operand / 4 * 4 : operand]));
    const float* tile_scales = shared->tile_scales[warp][step / 32 % 2][step % 32];
    float scales[4], sums[GATE ? 16 : 4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) scales[i] = tile_scales[i / 2] * shared->scales[operand][lane % 4 * 2 + i % 2];
    mbarrier_wait(shared->full[warpgroup][stage], step / STAGES % 2);
    __syncwarp();
    fence_operands(sums);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BLOCK / 32; ++k) wgmma_m64k32_e4m3(sums, a + 2 * k, b + 2 * k);
    wgmma_commit_group();
    wgmma_wait_group<0>();
    fence_operands(sums);
    sync_warpgroup();
    if (lane == step % 32) fetch(refill, stage);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float own = sums[i];
      if constexpr (GATE) own = one_of(warp % 4, sums[i], sums[4 + i], sums[8 + i], sums[12 + i]);
      total.x[i] += own * scales[i];
    }
    ++step;
  }

  __device__ __forceinline__ void run() {
    start();
#pragma unroll 1
    for (int i = 0; i < schedule.gate_tasks; ++i) {
      Fragment total = {};
#pragma unroll 1
      for (int turn = 0; turn < GATE_STEPS; ++turn) multiply<true>(turn * CONSUMERS + warp, total);
      shared->partial_sums[i % 2][warp][lane] = total;
      bar_sync<SUM_BARRIER, SUM_THREADS>();
    }
#pragma unroll 1
    for (int i = 0; i < schedule.down_tasks(); ++i) {
      const unsigned task = schedule.down_task(i);
      const unsigned quantizer = schedule.quantizer_of(i);
      const int visits[2] = {shared->visits[task / DOWN_TASKS][lane % 4 * 2],
                             shared->visits[task / DOWN_TASKS][lane % 4 * 2 + 1]};
      mbarrier_wait(shared->quantized[quantizer], 0);
      Fragment total = {};
#pragma unroll 1
      for (int block = 0; block < WIDTH_BLOCKS; ++block) multiply<false>(inner_operand(quantizer, block), total);
      unsigned short* out = arguments.out + task % DOWN_TASKS * BLOCK + 16 * warp + lane / 4;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (visits[j % 2] >= 0) out[visits[j % 2] * HIDDEN + j / 2 * 8] = to_bfloat16(total.x[j]);
    }
    cp_async_wait_all();
  }
};

__device__ float swiglu(float gate, float up, float limit) {
  if (CLAMPED) {  // NaN stays NaN.
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
  }
  return gate * sigmoid(gate) * up;
}

// One warp adds up the consumers' parts of each gate task, so that they never wait for its stores to be seen.
__device__ void finish_gate_tasks(const Arguments& arguments, const Schedule& schedule) {
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < schedule.gate_tasks; ++i) {
    const unsigned task = schedule.gate_task(i), expert = task / GATE_TASKS;
    bar_sync<SUM_BARRIER, SUM_THREADS>();
    Fragment total = {};
#pragma unroll
    for (int warp = 0; warp < CONSUMERS; ++warp) {
      const Fragment part = shared->partial_sums[i % 2][warp][lane];
#pragma unroll
      for (int j = 0; j < 4; ++j) total.x[j] += part.x[j];
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int visit = shared->visits[expert][lane % 4 * 2 + j];
      const int channel = task % GATE_TASKS * 8 + lane / 4;
      if (visit >= 0)
        arguments.inner[visit * WIDTH + channel] = to_bfloat16(swiglu(total.x[j], total.x[2 + j], arguments.limit));
    }
    __syncwarp();
    red_release_gpu(arguments.finished + expert, lane == 0);
  }
}

// One warp waits for an expert's gate tasks, and makes the operands of its down tasks.
__device__ void quantize_inner(const Arguments& arguments, int expert, int quantizer) {
  const int lane = threadIdx.x % 32;
  const int visit = shared->visits[expert][lane / 4];
  wait_or_trap<100>([&] { return ld_acquire_gpu(arguments.finished + expert) >= GATE_TASKS; });
  uint4 loaded[WIDTH_BLOCKS][4] = {};
#pragma unroll
  for (int i = 0; i < 4 * WIDTH_BLOCKS; ++i) {
    const unsigned short* source = arguments.inner + visit * WIDTH + i / 4 * BLOCK + lane % 4 * 32 + i % 4 * 8;
    if (visit >= 0) loaded[i / 4][i % 4] = __ldcg((const uint4*)source);
  }
#pragma unroll
  for (int block = 0; block < WIDTH_BLOCKS; ++block) {
    auto value = [&](int i) { return unpack_bf16(((const unsigned*)loaded[block])[i / 2], i % 2); };
    float amax = 1e-10f;
#pragma unroll
    for (int i = 0; i < 32; ++i) amax = fmaxf(amax, fabsf(value(i)));
    amax = fmaxf(amax, __shfl_xor_sync(FULL_MASK, amax, 1));
    amax = fmaxf(amax, __shfl_xor_sync(FULL_MASK, amax, 2));
    const float scale = amax * (1.0f / 448);
    const float inverse = __fdividef(1.0f, scale);
    auto pair = [&](int i) { return cvt_e4m3x2(value(i) * inverse, value(i + 1) * inverse); };
    auto word = [&](int i) { return pair(4 * i) | pair(4 * i + 2) << 16; };
    const int operand = inner_operand(quantizer, block);
    *(Vector*)(shared->codes[operand] + swizzled(lane / 4, lane % 4 * 2)) = {{word(0), word(1), word(2), word(3)}};
    *(Vector*)(shared->codes[operand] + swizzled(lane / 4, lane % 4 * 2 + 1)) = {{word(4), word(5), word(6), word(7)}};
    if (lane % 4 == 0) shared->scales[operand][lane / 4] = visit >= 0 ? scale * shared->shares[visit] : 0;
  }
  fence_proxy_async();
  mbarrier_arrive(shared->quantized[quantizer], true);
}

// The whole block lists the visited experts, and counts them. A thread has the visit of its own number, or an `id` of
// -1.
__device__ int list_experts(int id, float share) {
  if (id >= 0) atomicOr(&shared->visited[id / 32], 1u << id % 32);
  __syncthreads();
  int count = 0, higher = 0;
#pragma unroll
  for (int i = 0; i < EXPERT_WORDS; ++i) {
    const unsigned word = shared->visited[i];
    count += __popc(word);
    higher += __popc(i > id / 32 ? word : i == id / 32 ? word >> (id & 31) >> 1 : 0);
  }
  if (id >= 0) {
    shared->experts[higher] = id;
    shared->visits[higher][threadIdx.x / SLOTS] = threadIdx.x;
    shared->shares[threadIdx.x] = share;
  }
  __syncthreads();
  return count;
}

__device__ void prefetch_shared_experts(const char* gate_up_weights) {
  const char* first = gate_up_weights + 2ll * (EXPERTS - SHARED_EXPERTS) * WIDTH * HIDDEN;
  for (int row = blockIdx.x + threadIdx.x * BLOCKS; row < 2 * SHARED_EXPERTS * WIDTH; row += THREADS * BLOCKS)
    cp_async_bulk_prefetch_l2(first + row * HIDDEN, HIDDEN);
}

// `ids` and `shares` are a `Routing`.
extern "C" __global__ void __maxnreg__(112)
    stream_experts(const __grid_constant__ TensorMap gate_up, const __grid_constant__ TensorMap down,
                   const char* gate_up_weights, const float* gate_up_scales, const float* down_scales,
                   const char* codes, const float* scales, const int* ids, const float* shares, int* finished,
                   unsigned short* inner, unsigned short* out, int rows, float limit) {
  const int thread = threadIdx.x;
  const int warp = __shfl_sync(FULL_MASK, thread / 32, 0);
  const int visits = rows * SLOTS;
  griddepcontrol_launch_dependents();
  if (thread < 2 * STAGES) mbarrier_init(shared->full[thread / STAGES][thread % STAGES], 1);
  if (thread < QUANTIZERS) mbarrier_init(shared->quantized[thread], 32);
  fence_proxy_async();
  if (thread < EXPERT_WORDS) shared->visited[thread] = 0;
  for (int i = thread; i < MAX_VISITS * ROWS; i += THREADS) shared->visits[i / ROWS][i % ROWS] = -1;
  if (thread == 0) {
    prefetch_tensormap(gate_up);
    prefetch_tensormap(down);
  }
  prefetch_shared_experts(gate_up_weights);
  __syncthreads();
  griddepcontrol_wait();

  const int id = thread < visits ? __ldcg(ids + thread) : -1;
  const float share = thread < visits ? __ldcg(shares + thread) : 0;
  const bool pads = blockIdx.x < visits && __ldcg(ids + blockIdx.x) < 0;  // Each block zeroes one visit of padding.
  const Schedule schedule(list_experts(id, share));
  const Arguments arguments = {gate_up, down, gate_up_scales, down_scales, codes, scales, finished,
                               inner,   out,  rows,           limit};
  if (warp < CONSUMERS) {
    Consumer{arguments, schedule}.run();
    return;
  }
  for (int i = thread - 32 * CONSUMERS; pads && i < HIDDEN / 8; i += 32 * QUANTIZERS)
    ((Vector*)(out + blockIdx.x * HIDDEN))[i] = {};
  const int quantizer = warp - CONSUMERS;
  if (quantizer == QUANTIZERS - 1) finish_gate_tasks(arguments, schedule);
  if (const int expert = schedule.expert_of(quantizer); expert >= 0) quantize_inner(arguments, expert, quantizer);
}
