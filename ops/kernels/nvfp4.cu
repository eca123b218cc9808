// One of the two GEMMs of NVFP4 experts, for tiles of the rows that visit one expert, as in experts.py.
// It is CUDA C++ because widening the codes takes half of all instruction slots, and Triton's overhead the rest.
//
// A patch is a tile of 16 channels by 64 columns of a matrix, stored as `nvfp4.pack` leaves it: lane 4g + t of a warp
// owns the t-th group of 16 columns of channels 2g and 2g + 1. Its codes become bfloat16 in registers, and are the A
// operand. So channels lie along M, and visits along N.
//
// The host defines:
//   GATED                  1 for the gate and up GEMM, and 0 for the down GEMM
//   CHANNELS, DEPTH        a matrix's size
//   ROWS                   the visits in a tile
//   PATCHES_M, PATCHES_K   the patches that a warp takes in one step, along the channels and along the depth
//   TURNS                  how many sets of channels a block takes, one after another
//   EXPERTS, SLOTS, STAGES, RESIDENT, THREADS and SHARED_BYTES
//
// Before it waits, it reads nothing in the gate and up GEMM. The down GEMM waits only for its own tile's producers,
// and reads the visits at once, since the first GEMM waited for them.

#include "ptx.cu"

constexpr int WARPS = THREADS / 32, STEPS = DEPTH / 64 / PATCHES_K;
constexpr int WARP_M_TILES = GATED ? PATCHES_M / 2 : PATCHES_M;  // A warp's M tiles of 16 output channels.
// A code's bits, as a bfloat16, are its value times 2^-126. The scales make up for as much of that as they can
// hold, RAISED, and the matrix's factor for the REST.
constexpr float RAISED = 0x1p119f, REST = 0x1p7f;

struct Stage {
  Vector codes[WARPS][PATCHES_M][PATCHES_K][32];
  unsigned short scales[WARPS][PATCHES_M][PATCHES_K][32];
  Vector inputs[ROWS][8 * PATCHES_K + 1];  // The odd length spreads a warp's reads over all banks.
};

struct alignas(8) Visit {
  int index;
  float share;
};
static_assert(STAGES * sizeof(Stage) + ROWS * sizeof(Visit) <= SHARED_BYTES && PATCHES_K <= 8);
extern __shared__ Stage shared[];

#ifdef __CUDACC__
// Two FP8 scales times RAISED, as bfloat16.
__device__ unsigned raised(unsigned short scales) {
  float low, high;
  cvt_f32_e4m3x2(scales, low, high);
  return cvt_bf16x2(low * RAISED, high * RAISED);
}

// Two bfloat16 times one of two others. It is exact: a code has 2 significant bits and a scale 4.
__device__ unsigned scaled(unsigned pair, unsigned scales, int which) {
  return mul_bf16x2(pair, scales >> 16 * which);
}
#endif

// The i-th pair of a word's eight codes, over REST: see `nvfp4.PLACES`.
__device__ unsigned widened(unsigned word, int i, unsigned scales, int which) {
  return scaled((i < 3 ? word << 3 * i : (word >> 10 & 0x001b001b) * 0x4108) & 0x81c081c0, scales, which);
}

struct Tile {
  int expert, start, count;  // Of its expert's list. Past the last tile, the count is zero.
};

__device__ Tile find_tile(const int* counters, int tile) {
  constexpr int EACH = (EXPERTS + 31) / 32;
  int lane = threadIdx.x % 32, counts[EACH], own = 0;
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    counts[i] = lane * EACH + i < EXPERTS ? __ldcg(counters + lane * EACH + i) : 0;
    own += (counts[i] + ROWS - 1u) / ROWS;
  }
  int through = own;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    int lower = __shfl_up_sync(FULL_MASK, through, step);
    if (lane >= step) through += lower;
  }
  Tile found = {};
  int start = (tile - through + own) * ROWS;
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    if (start >= 0 && start < counts[i]) found = {lane * EACH + i, start, min(counts[i] - start, ROWS)};
    start -= (counts[i] + ROWS - 1u) / ROWS * ROWS;
  }
  return {__reduce_add_sync(FULL_MASK, found.expert), __reduce_add_sync(FULL_MASK, found.start),
          __reduce_add_sync(FULL_MASK, found.count)};
}

// Adds a stage's MMAs for the first `count` visits, with the fewest N tiles of 8 visits that cover them, up to N_TILES.
template <int N_TILES>
__device__ __forceinline__ void add_stage(float (&totals)[PATCHES_M][ROWS / 8][4], const Stage& stage, int count) {
  if constexpr (N_TILES > 1) {
    constexpr int FEWER = N_TILES > 4 ? N_TILES / 2 : N_TILES - 1;
    if (count <= 8 * FEWER) return add_stage<FEWER>(totals, stage, count);
  }
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < PATCHES_K; ++k) {
    Vector codes[PATCHES_M];
    unsigned scales[PATCHES_M];
#pragma unroll
    for (int m = 0; m < PATCHES_M; ++m) {
      codes[m] = stage.codes[warp][m][k][lane];
      scales[m] = raised(stage.scales[warp][m][k][lane]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      unsigned weights[PATCHES_M][2][4];
#pragma unroll
      for (int m = 0; m < PATCHES_M; ++m)
#pragma unroll
        for (int i = 0; i < 8; ++i)
          weights[m][i / 4][i % 4] = widened(codes[m].words[i % 2 * 2 + half], i / 2, scales[m], i % 2);
#pragma unroll
      for (int n = 0; n < N_TILES; ++n) {
        Vector x = stage.inputs[8 * n + lane / 4][8 * k + lane % 4 * 2 + half];
#pragma unroll
        for (int i = 0; i < 2; ++i)
#pragma unroll
          for (int m = 0; m < PATCHES_M; ++m)
            mma_m16n8k16(totals[m][n], weights[m][i], x.words[2 * i], x.words[2 * i + 1]);
      }
    }
  }
}

// A block takes one tile, and TURNS times WARPS * WARP_M_TILES M tiles. If GATED, it writes SiLU(gate) * up, and counts
// itself in `counters`. Otherwise it writes the weighted output, and waits for its tile's `producers` as
// `experts._down` does.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm(const Vector* x, const Vector* codes, const Vector* scales, const float* factors, int* counters,
         const int* members, const float* shares, unsigned* out, int rows, int producers) {
  constexpr int M_TILES = CHANNELS / 16;
  constexpr int K_TILES = DEPTH / 64;
  constexpr int MATRICES = 1 + GATED;
  constexpr int SPACING = THREADS / (8 * PATCHES_K);
  constexpr int COPIES = (ROWS + SPACING - 1) / SPACING;
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int splits = (M_TILES - 1) / (TURNS * WARPS * WARP_M_TILES) + 1;
  int index = blockIdx.x / splits;
  int first = (blockIdx.x % splits * TURNS * WARPS + warp) * WARP_M_TILES;
  int* finished = counters + EXPERTS + 1 + index;
  if (GATED) griddepcontrol_wait();
  griddepcontrol_launch_dependents();  // Only now: the down kernel reads the routing without waiting.
  Tile tile = find_tile(counters, index);
  if (tile.count) {
    members += tile.expert * rows + tile.start;
    long matrix = long(tile.expert) * MATRICES * M_TILES * K_TILES;
    codes += matrix * 32 + lane;
    scales += matrix * 4 + lane;
    auto copy_weights = [&](unsigned step, Stage& stage) {
#pragma unroll
      for (int m = 0; m < PATCHES_M; ++m) {
        unsigned m_tile = m / WARP_M_TILES * M_TILES +
                          min(int(first + step / STEPS * WARPS * WARP_M_TILES + m % WARP_M_TILES), M_TILES - 1);
        unsigned patch = m_tile * K_TILES + step % STEPS * PATCHES_K;
#pragma unroll
        for (int k = 0; k < PATCHES_K; ++k) cp_async_cg(&stage.codes[warp][m][k][lane], codes + patch * 32 + k * 32);
        if (lane < 4 * PATCHES_K) cp_async_cg((Vector*)stage.scales[warp][m] + lane, scales + patch * 4);
      }
    };
    int steps = TURNS * STEPS;
    int row = threadIdx.x / (8 * PATCHES_K);
    int column = threadIdx.x % (8 * PATCHES_K);
    for (int step = 0; step < min(STAGES - 1, steps); ++step) copy_weights(step, shared[step]);

    unsigned sources[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; ++i)
      sources[i] =
          __ldcg(members + min(row + i * SPACING, tile.count - 1)) / (GATED ? SLOTS : 1) * (DEPTH / 8) + column;
    auto copy_inputs = [&](unsigned step, Stage& stage) {  // Rubbish past `count` reaches no result that is kept.
#pragma unroll
      for (int i = 0; i < COPIES; ++i)
        if (row + i * SPACING < tile.count)
          cp_async_cg(&stage.inputs[row + i * SPACING][column], x + (sources[i] + step % STEPS * 8 * PATCHES_K));
    };
    Visit* visits = (Visit*)(shared + STAGES);
    for (int i = threadIdx.x; i < tile.count; i += THREADS) {
      int visit = __ldcg(members + i);
      visits[i] = {visit, GATED ? 1 : __ldcg(shares + visit)};
    }
    float factor = factors[MATRICES * tile.expert] * REST;
    float up_factor = factors[MATRICES * tile.expert + GATED] * REST;
    if (!GATED) {
      if (threadIdx.x == 0) wait_or_trap([&] { return ld_acquire_gpu(finished) >= producers; });
      __syncthreads();
    }
    for (int step = 0; step < STAGES - 1; ++step) {
      if (step < steps) copy_inputs(step, shared[step]);
      cp_async_commit_group();
    }

    for (int turn = 0, reading = 0, writing = STAGES - 1; turn < TURNS; ++turn) {
      float totals[PATCHES_M][ROWS / 8][4] = {};
#pragma unroll 1
      for (int ahead = turn * STEPS + STAGES - 1; ahead < (turn + 1) * STEPS + STAGES - 1; ++ahead) {
        cp_async_wait_group<STAGES - 2>();
        __syncthreads();
        if (ahead < steps) {
          copy_weights(ahead, shared[writing]);
          copy_inputs(ahead, shared[writing]);
        }
        cp_async_commit_group();
        add_stage<ROWS / 8>(totals, shared[reading], tile.count);
        writing = reading;
        reading = reading == STAGES - 1 ? 0 : reading + 1;
      }
      int m_tile = first + turn * WARPS * WARP_M_TILES;
#pragma unroll
      for (int i = 0; i < ROWS / 4; ++i) {
        int place = i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (place >= tile.count) break;
        Visit visit = visits[place];
        auto result = [&](int m, int channel) {
          float value = totals[m][i / 2][2 * channel + i % 2] * factor;
          if (!GATED) return value * visit.share;
          return value * sigmoid(value) * totals[PATCHES_M - WARP_M_TILES + m][i / 2][2 * channel + i % 2] * up_factor;
        };
        unsigned* target = out + long(visit.index) * (CHANNELS / 2) + m_tile * 8 + lane / 4;
#pragma unroll
        for (int m = 0; m < WARP_M_TILES; ++m)
          if (m_tile + m < M_TILES) target[8 * m] = cvt_bf16x2(result(m, 0), result(m, 1));
      }
    }
    if (GATED) {
      __syncthreads();
      if (threadIdx.x == 0) red_release_gpu(finished);
    }
  }
  if (!GATED && blockIdx.x == gridDim.x - 1) griddepcontrol_wait();  // Keeps the chain's order.
}
