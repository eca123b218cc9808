// Both GEMMs of block-FP8 experts, for many rows. The host defines HIDDEN, WIDTH, SLOTS, EXPERTS, TASK_N_TILES, LAG,
// CLUSTER and CLAMPED.
//
// A visit is one row routed to one expert, and a tile is up to 128 visits to one expert. Its gate tasks each make 128
// channels of SiLU(gate) * up, in FP8. Its down tasks each make TASK_N_TILES N tiles, of 256 output channels.
// Persistent blocks take tasks from one queue, in which a tile's down tasks come LAG tiles after its gate tasks.
// Arithmetic bounds the gate tasks and memory the down tasks, so they hide each other. A task waits only for tasks that
// running blocks took before it, so the queue cannot deadlock.
//
// In a block, one producer warpgroup fills a ring of stages, and two consumer warpgroups halve each stage's channels.
// The tensor maps reorder every 32 rows of weights, so that a consumer thread's results are 8 neighbouring channels.
//
// With a CLUSTER of 2, two blocks work in step. Where an expert has two tiles they take one each, and share one read of
// the weights. A tile with no partner is split between them by its tasks.
//
// Before it waits, it reads nothing.

#include "ptx.cu"

constexpr int BLOCK = 128;  // Channels that share a scale, and the depth of a stage.
constexpr int WGMMA_M = 64;  // The rows of one `wgmma`. A tile is one or two such M tiles.
constexpr int TILE = 128;  // The most visits in a tile.
constexpr int CHANNELS = 256;  // The rows of weights in a stage.
constexpr int BOX = 64;  // The rows of weights in one bulk copy.
constexpr int STAGES = 4;
constexpr int HIDDEN_BLOCKS = HIDDEN / BLOCK;
constexpr int WIDTH_BLOCKS = WIDTH / BLOCK;
constexpr int N_TILES = HIDDEN / CHANNELS;
constexpr int GATE_TASKS = WIDTH_BLOCKS, DOWN_TASKS = N_TILES / TASK_N_TILES;
constexpr int QUAD = 4;  // A row's scales are copied for this many blocks at once, and padded to whole such quads.
constexpr int HIDDEN_SCALES = (HIDDEN_BLOCKS + QUAD - 1) / QUAD * QUAD;
constexpr int WIDTH_SCALES = (WIDTH_BLOCKS + QUAD - 1) / QUAD * QUAD;
constexpr int TICKETS = 8;  // More than the tasks that can be in the ring at once.
constexpr int CONSUMER_WARPS = 8;

struct Task {
  int tile;
  int index;  // Which of the tile's tasks. The gate tasks come first.
  int expert;
  int start;  // The tile's place in its expert's list.
  int count;  // The tile's visits. Zero ends the queue.
  int paired;  // Whether the other block of the cluster needs the same weights.
};

struct Shared {
  char weights[STAGES][CHANNELS * BLOCK];
  char inputs[STAGES][TILE * BLOCK];
  float input_scales[2 * STAGES][TILE][QUAD];  // They outlive their stage, so there are twice as many buffers.
  float weight_scales[STAGES][2];  // The gate's and the up projection's, or those of the two halves of an N tile.
  Mbarrier full[STAGES], empty[STAGES];
  Task tasks[STAGES];  // Each is written with its first stage.
  float amaxes[2][TILE];
  volatile int tickets[TICKETS];
  int counts[EXPERTS], tile_ends[EXPERTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == 384 && HIDDEN % CHANNELS == 0 && WIDTH % BLOCK == 0);
static_assert(N_TILES % (TASK_N_TILES * CLUSTER) == 0 && GATE_TASKS % CLUSTER == 0);
extern __shared__ __align__(1024) Shared shared[];

struct Arguments {
  const char* codes;            // [rows, HIDDEN]
  const float* scales;          // [rows, HIDDEN_SCALES]
  const float* gate_up_scales;  // [EXPERTS, 2 * WIDTH_BLOCKS, HIDDEN_BLOCKS]
  const float* down_scales;     // [EXPERTS, HIDDEN_BLOCKS, WIDTH_BLOCKS]
  int* finished;                // [tiles], the warps that have written their part of a tile's inner values
  int* queue;                   // The next ticket.
  const int* members;           // [EXPERTS, rows]
  const float* shares;          // [visits]
  char* inner;                  // [tiles * TILE, WIDTH]
  float* inner_scales;          // [tiles * TILE, WIDTH_SCALES], times the visit's share
  char* out;                    // [visits, HIDDEN], bfloat16
  int rows;
  int width_blocks;  // WIDTH_BLOCKS, hidden from the compiler, which spills if it can unroll the down GEMM.
  float limit;       // If CLAMPED, on the gate from above, and on the up projection from both sides.
};

// A place in the ring of stages.
struct PipelineState {
  int stage = 0, parity = 0;
  __device__ int scales_buffer() const { return parity * STAGES + stage; }
  __device__ void advance() {
    if (++stage == STAGES) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// A barrier for the n-th warps of the two consumer warpgroups.
__device__ void sync_warp_pair(int warp) { bar_sync<64>(2 + warp); }

__device__ int cluster_rank() { return blockIdx.x % CLUSTER; }

// Copy BOX rows of one block of weights. With MULTICAST they land in both blocks of the cluster.
template <bool MULTICAST>
__device__ void tma_load_box(void* to, const TensorMap& map, int row, int column, Mbarrier& barrier) {
  cp_async_bulk_tensor_5d<MULTICAST>(to, map, column, row / 32, barrier);
}

// Start sums = a [WGMMA_M, BLOCK] times the transpose of b [128, BLOCK]. Both are addresses in units of 16 bytes.
__device__ void wgmma_start(float (&sums)[64], unsigned a, unsigned b) {
  fence_operands(sums);
  wgmma_m64n128k32_e4m3_x4(sums, a, b);
}
__device__ void wgmma_finish(float (&sums)[64]) {
  wgmma_wait_group<0>();
  fence_operands(sums);
}

// One warp notes each expert's visits, and where its tiles end.
__device__ void count_tiles(const int* counts) {
  constexpr int ROUNDS = (EXPERTS + 31) / 32;
  const int lane = threadIdx.x;
  int own[ROUNDS], before = 0;
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) own[i] = 32 * i + lane < EXPERTS ? __ldcg(counts + 32 * i + lane) : 0;
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    int end = (own[i] + TILE - 1) / TILE;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int lower = __shfl_up_sync(FULL_MASK, end, distance);
      if (lane >= distance) end += lower;
    }
    if (32 * i + lane < EXPERTS) {
      shared->counts[32 * i + lane] = own[i];
      shared->tile_ends[32 * i + lane] = before + end;
    }
    before += __shfl_sync(FULL_MASK, end, 31);
  }
}

// The queue holds the first tiles' gate tasks, then both kinds in turn, then the last tiles' down tasks. A
// ticket stands for one task for each block of the cluster.
__device__ Task task_of(int ticket) {
  constexpr int GATES = GATE_TASKS / CLUSTER;
  constexpr int DOWNS = DOWN_TASKS / CLUSTER;
  constexpr int BOTH = GATES + DOWNS;
  const int tiles = shared->tile_ends[EXPERTS - 1], lag = min(LAG, tiles);
  const int mixed = ticket - lag * GATES;
  const int closing = mixed - (tiles - lag) * BOTH;
  Task task = {};
  if (mixed < 0) {
    task.tile = ticket / GATES;
    task.index = ticket % GATES;
  } else if (closing < 0) {
    task.index = mixed % BOTH;
    task.tile = mixed / BOTH + (task.index < GATES ? lag : 0);
  } else {
    task.tile = tiles - lag + closing / DOWNS;
    task.index = GATES + closing % DOWNS;
  }
  if (task.tile >= tiles) return task;
  int earlier = 0;
  for (int expert = threadIdx.x % 32; expert < EXPERTS; expert += 32) earlier += shared->tile_ends[expert] <= task.tile;
  task.expert = __reduce_add_sync(FULL_MASK, earlier);
  const int first_tile = task.expert ? shared->tile_ends[task.expert - 1] : 0;
  if (CLUSTER == 2) {
    // Partners divide their tasks by index between their two tickets, and each ticket by tile between the blocks.
    const int side = (task.tile - first_tile) % 2;
    task.paired = side == 1 || task.tile + 1 < shared->tile_ends[task.expert];
    task.index = 2 * task.index + (task.paired ? side : cluster_rank());
    if (task.paired) task.tile += cluster_rank() - side;
  }
  task.start = (task.tile - first_tile) * TILE;
  task.count = min(TILE, shared->counts[task.expert] - task.start);
  return task;
}

__device__ int first_n_tile(const Task& task) { return (task.index - GATE_TASKS) * TASK_N_TILES; }
__device__ int last_n_tile(const Task& task) { return first_n_tile(task) + TASK_N_TILES - 1; }

// Eight producer threads copy a row's 128 bytes, so each thread has a part of every sixteenth row.
struct Producer {
  static constexpr int COPIES = TILE / 16, BOXES = CHANNELS / BOX;
  const Arguments& arguments;
  const int thread = threadIdx.x % 128;
  PipelineState pipeline;
  Task task;

  __device__ void wait_until_empty() {
    wait_or_trap([&] { return mbarrier_try_wait(shared->empty[pipeline.stage], pipeline.parity ^ 1); });
  }

  // Wait until the next stage is empty, and start copying its weights: box i starts at `row_of(i)`.
  template <class Row>
  __device__ void load_weights(const TensorMap& map, int block, Row row_of) {
    const int stage = pipeline.stage;
    wait_until_empty();
    if (thread != 0) return;
    shared->tasks[stage] = task;
    mbarrier_arrive_expect_tx(shared->full[stage], CHANNELS * BLOCK);
    auto place = [&](int box) { return shared->weights[stage] + box * BOX * BLOCK; };
    if (CLUSTER == 2 && task.paired) {
#pragma unroll
      for (int i = 0; i < BOXES / 2; ++i) {
        const int box = 2 * cluster_rank() + i;
        tma_load_box<true>(place(box), map, row_of(box), block * BLOCK, shared->full[stage]);
      }
    } else {
#pragma unroll
      for (int box = 0; box < BOXES; ++box)
        tma_load_box<false>(place(box), map, row_of(box), block * BLOCK, shared->full[stage]);
    }
  }

  // This thread's i-th row is at `source(i)`.
  template <class Source>
  __device__ void load_inputs(Source source) {
    const int row = thread / 8, chunk = thread % 8;
    const unsigned first = shared_address(shared->inputs[pipeline.stage]) + swizzled(row, chunk);
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      if (16 * i < WGMMA_M || task.count > WGMMA_M)
        cp_async<16>(first + 16 * i * BLOCK, source(i) + chunk * 16, row + 16 * i < task.count);
    }
  }

  // Start copying the scales, which completes the stage. Both pointers are to those of block 0.
  __device__ void load_scales(int block, const float* input_scales, const float* weight_scales) {
    if (block % QUAD == 0 && thread < task.count)
      cp_async<16>(shared_address(shared->input_scales[pipeline.scales_buffer()][thread]), input_scales + block);
    if (thread < 2)
      cp_async_ca<4>(shared_address(&shared->weight_scales[pipeline.stage][thread]), weight_scales + block);
    cp_async_mbarrier_arrive_noinc(shared->full[pipeline.stage]);
    pipeline.advance();
  }

  __device__ void load_gate_task(const TensorMap& map) {
    const int* visits = arguments.members + task.expert * arguments.rows + task.start;
    auto row_at = [&](int place) { return unsigned(__ldcg(visits + min(place, task.count - 1))) / SLOTS; };
    unsigned offsets[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; ++i) offsets[i] = row_at(thread / 8 + 16 * i) * HIDDEN;
    const float* input_scales = arguments.scales + row_at(thread) * HIDDEN_SCALES;
    const float* weight_scales =
        arguments.gate_up_scales + ((2 * task.expert + thread % 2) * WIDTH_BLOCKS + task.index) * HIDDEN_BLOCKS;
    const int gate_row = 2 * task.expert * WIDTH + task.index * BLOCK;
#pragma unroll 1
    for (int block = 0; block < HIDDEN_BLOCKS; ++block) {
      // Each consumer gets 64 rows of the gate, then the same rows of the up projection.
      load_weights(map, block, [&](int box) { return gate_row + box / 2 * BOX + box % 2 * WIDTH; });
      load_inputs([&](int i) { return arguments.codes + block * BLOCK + offsets[i]; });
      load_scales(block, input_scales, weight_scales);
    }
  }

  __device__ void load_down_task(const TensorMap& map) {
    wait_or_trap([&] { return ld_acquire_gpu(arguments.finished + task.tile) == GATE_TASKS * CONSUMER_WARPS; });
    const char* inner = arguments.inner + (size_t(task.tile) * TILE + thread / 8) * WIDTH;
    const float* input_scales = arguments.inner_scales + (task.tile * TILE + thread) * WIDTH_SCALES;
#pragma unroll 1
    for (int n_tile = first_n_tile(task); n_tile <= last_n_tile(task); ++n_tile) {
      const int first_row = task.expert * HIDDEN + n_tile * CHANNELS;
      const float* weight_scales = arguments.down_scales + (first_row / BLOCK + thread % 2) * WIDTH_BLOCKS;
      // Once every stage has been filled, a narrow expert's inputs are already in the stages that need them.
      const bool in_place = STAGES % WIDTH_BLOCKS == 0 && (n_tile - first_n_tile(task)) * WIDTH_BLOCKS >= STAGES;
#pragma unroll 1
      for (int block = 0; block < WIDTH_BLOCKS; ++block) {
        load_weights(map, block, [&](int box) { return first_row + box * BOX; });
        if (!in_place) load_inputs([&](int i) { return inner + block * BLOCK + 16 * i * WIDTH; });
        load_scales(block, input_scales, weight_scales);
      }
    }
  }

  // One thread draws the cluster's next ticket. Tickets only grow, so a larger one than the last is the new one.
  __device__ int next_ticket(int turn, int last) {
    volatile int& place = shared->tickets[turn % TICKETS];
    if (thread == 0 && cluster_rank() == 0) {
      const int ticket = atomicAdd(arguments.queue, 1);
#pragma unroll
      for (int rank = 0; rank < CLUSTER; ++rank) st_shared_cluster(mapa(&place, rank), ticket);
    }
    __syncwarp();
    wait_or_trap([&] { return place > last; });
    return __shfl_sync(FULL_MASK, place, 0);
  }

  __device__ void run(const TensorMap& gate_up, const TensorMap& down) {
    for (int turn = 0, ticket = -1;; ++turn) {
      ticket = next_ticket(turn, ticket);
      task = task_of(ticket);
      if (task.count == 0) break;
      if (task.index < GATE_TASKS) load_gate_task(gate_up);
      else load_down_task(down);
    }
    // A last stage with no data tells the consumers to stop.
    wait_until_empty();
    if (thread == 0) {
      shared->tasks[pipeline.stage] = task;
      mbarrier_arrive(shared->full[pipeline.stage], true);
    }
    cp_async_wait_all();
    mbarrier_arrive(shared->full[pipeline.stage], true);
  }
};

// A consumer thread holds two rows of each M tile, 8 apart. For the h-th of them, registers `at(group, h, 0..7)` are
// the 8 channels from `32 * group + 8 * (lane % 4)` on.
__device__ constexpr int at(int group, int h, int channel) {
  return 16 * group + channel / 2 * 4 + 2 * h + channel % 2;
}

struct Consumer {
  const Arguments& arguments;
  const int warpgroup = __shfl_sync(FULL_MASK, threadIdx.x / 128, 0);
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  const unsigned empty = mapa(shared->empty, lane % CLUSTER);  // A warp's n-th lane frees stages in the n-th block.
  PipelineState pipeline;
  int scales_buffer = 0;

  __device__ int row(int m, int h) const { return m * WGMMA_M + 16 * warp + 8 * h + lane / 4; }

  // The visit in a row of the tile, or -1.
  __device__ int visit(const Task& task, int row) const {
    return row < task.count ? __ldcg(arguments.members + task.expert * arguments.rows + task.start + row) : -1;
  }

  // Add the next stage's GEMM to `totals`, or with FIRST replace them. `meanwhile(m)` runs beside each wgmma.
  template <bool GATE, bool FIRST, int M_TILES, class Work>
  __device__ void multiply(int block, float (&totals)[M_TILES][64], float (&partial)[64], Work meanwhile) {
    const int stage = pipeline.stage;
    const unsigned inputs = shared_address(shared->inputs[stage]) / 16;
    const unsigned weights = shared_address(shared->weights[stage] + warpgroup * 128 * BLOCK) / 16;
    // The barrier alone orders the producers' cp.async before the wgmma. A proxy fence here would also wait for this
    // thread's stores.
    mbarrier_wait(shared->full[stage], pipeline.parity);
    if (block % QUAD == 0) scales_buffer = pipeline.scales_buffer();
#pragma unroll
    for (int m = 0; m < M_TILES; ++m) {
      wgmma_start(partial, inputs + m * (WGMMA_M * BLOCK / 16), weights);
      meanwhile(m);
      float scales[2][2];  // By the half of the channels, and the row.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float weight_scale = shared->weight_scales[stage][GATE ? i / 2 : warpgroup];
        scales[i / 2][i % 2] = weight_scale * shared->input_scales[scales_buffer][row(m, i % 2)][block % QUAD];
      }
      wgmma_finish(partial);
      if (m == M_TILES - 1) mbarrier_arrive_cluster(empty + stage * sizeof(Mbarrier), lane < CLUSTER);
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        const float scale = scales[i / 32][i / 2 % 2];
        totals[m][i] = FIRST ? partial[i] * scale : fmaf(partial[i], scale, totals[m][i]);
      }
      fence_operands(totals[m]);
    }
    pipeline.advance();
  }

  template <int M_TILES>
  __device__ void gate(const Task& task, float (&partial)[64]) {
    float totals[M_TILES][64] = {};
#pragma unroll 1
    for (int block = 0; block < HIDDEN_BLOCKS; ++block) multiply<true, false>(block, totals, partial, [](int) {});

    // A scale covers both warpgroups' channels, so each warp trades its rows' amax with the same warp of the other.
    float shares[2 * M_TILES];
#pragma unroll
    for (int i = 0; i < 2 * M_TILES; ++i) {
      const int m = i / 2, h = i % 2;
      shares[i] = __ldcg(arguments.shares + max(visit(task, row(m, h)), 0));
      float amax = 1e-10f;
#pragma unroll
      for (int c = 0; c < 16; ++c) {
        float& value = totals[m][at(c / 8, h, c % 8)];
        float up = totals[m][at(2 + c / 8, h, c % 8)];
        if (CLAMPED) {
          value = value > arguments.limit ? arguments.limit : value;  // Unlike fminf, this keeps a NaN.
          up = fabsf(up) > arguments.limit ? copysignf(arguments.limit, up) : up;
        }
        value = unpack_bf16(cvt_bf16x2(0, value * sigmoid(value) * up), 1);
        amax = fmaxf(amax, fabsf(value));
      }
      amax = fmaxf(amax, __shfl_xor_sync(FULL_MASK, amax, 1));
      amax = fmaxf(amax, __shfl_xor_sync(FULL_MASK, amax, 2));
      if (lane % 4 == 0) shared->amaxes[warpgroup][row(m, h)] = amax;
    }
    sync_warp_pair(warp);
#pragma unroll
    for (int i = 0; i < 2 * M_TILES; ++i) {
      const int m = i / 2, h = i % 2, own = row(m, h);
      if (own >= task.count) continue;
      const float scale = fmaxf(shared->amaxes[0][own], shared->amaxes[1][own]) * (1.0f / 448);
      const float inverse = __fdividef(1.0f, scale);
      char* target = arguments.inner + (size_t(task.tile) * TILE + own) * WIDTH + task.index * BLOCK + warpgroup * BOX;
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        auto pair = [&](int c) {
          return unsigned(cvt_e4m3x2(totals[m][at(group, h, c)] * inverse, totals[m][at(group, h, c + 1)] * inverse));
        };
        *reinterpret_cast<uint2*>(target + 32 * group + 8 * (lane % 4)) =
            make_uint2(pair(0) | pair(2) << 16, pair(4) | pair(6) << 16);
      }
      if (warpgroup == 0 && lane % 4 == 0)
        arguments.inner_scales[(task.tile * TILE + own) * WIDTH_SCALES + task.index] = scale * shares[i];
    }
    sync_warp_pair(warp);
    red_release_gpu(arguments.finished + task.tile, lane == 0);
  }

  // Replace `totals` with the down GEMM of the next N tile.
  template <int M_TILES, class Work>
  __device__ void multiply_n_tile(float (&totals)[M_TILES][64], float (&partial)[64], Work meanwhile) {
    multiply<false, true>(0, totals, partial, meanwhile);
#pragma unroll 1
    for (int block = 1; block < arguments.width_blocks; ++block)
      multiply<false, false>(block, totals, partial, [](int) {});
  }

  template <int M_TILES>
  __device__ void down(const Task& task, float (&partial)[64]) {
    int visits[M_TILES][2];
#pragma unroll
    for (int i = 0; i < 2 * M_TILES; ++i) visits[i / 2][i % 2] = visit(task, row(i / 2, i % 2));
    float totals[M_TILES][64] = {};
    auto store = [&](int m, int n_tile) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int channel = n_tile * CHANNELS + warpgroup * 128 + 8 * (lane % 4);
        uint4* target = reinterpret_cast<uint4*>(arguments.out + 2 * (size_t(visits[m][h]) * HIDDEN + channel));
#pragma unroll
        for (int group = 0; group < 4; ++group) {
          auto pair = [&](int c) { return cvt_bf16x2(totals[m][at(group, h, c)], totals[m][at(group, h, c + 1)]); };
          const uint4 eight = make_uint4(pair(0), pair(2), pair(4), pair(6));
          if (visits[m][h] >= 0) __stcs(target + 4 * group, eight);
        }
      }
    };
    const int last = last_n_tile(task);
    multiply_n_tile(totals, partial, [](int) {});
    // An N tile's results are stored while the next one's first GEMM is on the tensor cores.
#pragma unroll 1
    for (int n_tile = first_n_tile(task); n_tile < last; ++n_tile)
      multiply_n_tile(totals, partial, [&](int m) { store(m, n_tile); });
#pragma unroll
    for (int m = 0; m < M_TILES; ++m) store(m, last);
  }

  __device__ void run() {
    float partial[64] = {};
    while (true) {
      mbarrier_wait(shared->full[pipeline.stage], pipeline.parity);
      Task task = shared->tasks[pipeline.stage];
      task.count = __shfl_sync(FULL_MASK, task.count, 0);  // This tells the compiler that a warp's branches agree.
      task.index = __shfl_sync(FULL_MASK, task.index, 0);
      if (task.count == 0) return;
      if (task.index < GATE_TASKS) {
        if (task.count > WGMMA_M) gate<2>(task, partial);
        else gate<1>(task, partial);
      } else {
        if (task.count > WGMMA_M) down<2>(task, partial);
        else down<1>(task, partial);
      }
      __syncwarp();  // Without this the compiler fears divergence, gives up its uniform registers, and spills.
    }
  }
};

// `counters` holds each expert's visits, then a zero for each of `tiles`, then a zero for the queue.
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
    experts(const __grid_constant__ TensorMap gate_up, const __grid_constant__ TensorMap down, const char* codes,
            const float* scales, const float* gate_up_scales, const float* down_scales, int* counters,
            const int* members, const float* shares, char* inner, float* inner_scales, char* out, int rows, int tiles,
            int width_blocks, float limit) {
  griddepcontrol_launch_dependents();
  if (threadIdx.x < STAGES) {
    mbarrier_init(shared->full[threadIdx.x], 128 + 1);  // Each producer's copies, and the bulk copies.
    mbarrier_init(shared->empty[threadIdx.x], CLUSTER * CONSUMER_WARPS);
    fence_proxy_async();
  }
  if (threadIdx.x < TICKETS) shared->tickets[threadIdx.x] = -1;
  barrier_cluster();
  griddepcontrol_wait();
  if (threadIdx.x < 32) count_tiles(counters);
  __syncthreads();
  int* finished = counters + EXPERTS;
  int* queue = finished + tiles;
  const Arguments arguments = {codes, scales, gate_up_scales, down_scales, finished, queue, members, shares,
                               inner, inner_scales, out, rows, width_blocks, limit};
  if (__shfl_sync(FULL_MASK, threadIdx.x / 128, 0) == 2) {
    setmaxnreg_dec<40>();
    Producer{arguments}.run(gate_up, down);
  } else {
    setmaxnreg_inc<232>();
    Consumer{arguments}.run();
  }
  if (CLUSTER > 1) barrier_cluster();  // The other block may still be freeing stages in this one.
}
