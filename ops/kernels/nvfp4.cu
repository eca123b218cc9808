// One of the two GEMMs of NVFP4 experts, for tiles of the rows that visit one expert, as in experts.py.
// It is CUDA C++ because widening the codes takes half of all instruction slots, and Triton's overhead the rest.
//
// A patch is 16 channels by 64 columns of a matrix, stored as `nvfp4.pack` leaves it: lane 4g + t of a warp owns group
// t of channels 2g and 2g + 1. Its codes become bfloat16 in registers, and are the tensor cores' left side.
//
// The host defines: GATED, for the gate and up GEMM; a matrix's CHANNELS and DEPTH; EXPERTS and SLOTS; a tile's ROWS;
// how many patches a warp takes in one step, TALL by WIDE; TURNS, STAGES, RESIDENT, THREADS and SHARED_BYTES.
//
// Before it waits, it reads nothing in the gate and up GEMM. The down GEMM waits only for its own tile's producers,
// and reads the visits at once, since the first GEMM waited for them.

#include "ptx.cu"

constexpr int WARPS = THREADS / 32, STEPS = DEPTH / 64 / WIDE;
constexpr int OWN = GATED ? TALL / 2 : TALL;  // A warp's strips of 16 output channels.
// A code's bits, as a bfloat16, are its value times 2^-126. The scales make up for as much of that as they can hold.
constexpr float RAISED = 0x1p119f, REST = 0x1p7f;

struct Stage {
  Vector codes[WARPS][TALL][WIDE][32];
  unsigned short scales[WARPS][TALL][WIDE][32];
  Vector inputs[ROWS][8 * WIDE + 1];  // The odd length spreads a warp's reads over all banks.
};

struct alignas(8) Visit {
  int number;
  float share;
};
static_assert(STAGES * sizeof(Stage) + ROWS * sizeof(Visit) <= SHARED_BYTES && WIDE <= 8);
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
    int lower = __shfl_up_sync(WARP, through, step);
    if (lane >= step) through += lower;
  }
  Tile found = {};
  int start = (tile - through + own) * ROWS;
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    if (start >= 0 && start < counts[i]) found = {lane * EACH + i, start, min(counts[i] - start, ROWS)};
    start -= (counts[i] + ROWS - 1u) / ROWS * ROWS;
  }
  return {__reduce_add_sync(WARP, found.expert), __reduce_add_sync(WARP, found.start),
          __reduce_add_sync(WARP, found.count)};
}

// Adds a stage's MMAs for the first `count` visits, at the cost of EIGHTS times 8 visits or the least that will do.
template <int EIGHTS>
__device__ __forceinline__ void add_stage(float (&totals)[TALL][ROWS / 8][4], const Stage& stage, int count) {
  if constexpr (EIGHTS > 1) {
    constexpr int FEWER = EIGHTS > 4 ? EIGHTS / 2 : EIGHTS - 1;
    if (count <= 8 * FEWER) return add_stage<FEWER>(totals, stage, count);
  }
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < WIDE; ++k) {
    Vector codes[TALL];
    unsigned scales[TALL];
#pragma unroll
    for (int m = 0; m < TALL; ++m)
      codes[m] = stage.codes[warp][m][k][lane], scales[m] = raised(stage.scales[warp][m][k][lane]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      unsigned weights[TALL][2][4];
#pragma unroll
      for (int m = 0; m < TALL; ++m)
#pragma unroll
        for (int i = 0; i < 8; ++i)
          weights[m][i / 4][i % 4] = widened(codes[m].words[i % 2 * 2 + half], i / 2, scales[m], i % 2);
#pragma unroll
      for (int n = 0; n < EIGHTS; ++n) {
        Vector x = stage.inputs[8 * n + lane / 4][8 * k + lane % 4 * 2 + half];
#pragma unroll
        for (int i = 0; i < 2; ++i)
#pragma unroll
          for (int m = 0; m < TALL; ++m) mma_m16n8k16(totals[m][n], weights[m][i], x.words[2 * i], x.words[2 * i + 1]);
      }
    }
  }
}

// A block takes one tile, and TURNS times WARPS * OWN strips. GATED, it writes SiLU(gate) * up, and counts itself
// in `counters`. Otherwise it writes the weighted output, and waits for its tile's `producers` as `experts._down` does.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm(const Vector* x, const Vector* codes, const Vector* scales, const float* factors, int* counters,
         const int* members, const float* shares, unsigned* out, int rows, int producers) {
  constexpr int STRIPS = CHANNELS / 16, PATCHES = DEPTH / 64, MATRICES = 1 + GATED;
  constexpr int SPACING = THREADS / (8 * WIDE), COPIES = (ROWS + SPACING - 1) / SPACING;
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int splits = (STRIPS - 1) / (TURNS * WARPS * OWN) + 1, number = blockIdx.x / splits;
  int first = (blockIdx.x % splits * TURNS * WARPS + warp) * OWN, *finished = counters + EXPERTS + 1 + number;
  if (GATED) griddepcontrol_wait();
  griddepcontrol_launch_dependents();  // Only now: the down kernel reads the routing without waiting.
  Tile tile = find_tile(counters, number);
  if (tile.count) {
    members += tile.expert * rows + tile.start;
    long matrix = long(tile.expert) * MATRICES * STRIPS * PATCHES;
    codes += matrix * 32 + lane, scales += matrix * 4 + lane;
    auto copy_weights = [&](unsigned step, Stage& stage) {
#pragma unroll
      for (int m = 0; m < TALL; ++m) {
        unsigned strip = m / OWN * STRIPS + min(int(first + step / STEPS * WARPS * OWN + m % OWN), STRIPS - 1);
        unsigned patch = strip * PATCHES + step % STEPS * WIDE;
#pragma unroll
        for (int k = 0; k < WIDE; ++k) cp_async_cg(&stage.codes[warp][m][k][lane], codes + patch * 32 + k * 32);
        if (lane < 4 * WIDE) cp_async_cg((Vector*)stage.scales[warp][m] + lane, scales + patch * 4);
      }
    };
    int steps = TURNS * STEPS, row = threadIdx.x / (8 * WIDE), column = threadIdx.x % (8 * WIDE);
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
          cp_async_cg(&stage.inputs[row + i * SPACING][column], x + (sources[i] + step % STEPS * 8 * WIDE));
    };
    Visit* visits = (Visit*)(shared + STAGES);
    for (int i = threadIdx.x; i < tile.count; i += THREADS) {
      int visit = __ldcg(members + i);
      visits[i] = {visit, GATED ? 1 : __ldcg(shares + visit)};
    }
    float factor = factors[MATRICES * tile.expert] * REST, last_factor = factors[MATRICES * tile.expert + GATED] * REST;
    if (!GATED) {
      while (threadIdx.x == 0 && ld_acquire_gpu(finished) < producers) {
      }
      __syncthreads();
    }
    for (int step = 0; step < STAGES - 1; ++step) {
      if (step < steps) copy_inputs(step, shared[step]);
      cp_async_commit_group();
    }

    for (int turn = 0, reading = 0, writing = STAGES - 1; turn < TURNS; ++turn) {
      float totals[TALL][ROWS / 8][4] = {};
#pragma unroll 1
      for (int ahead = turn * STEPS + STAGES - 1; ahead < (turn + 1) * STEPS + STAGES - 1; ++ahead) {
        cp_async_wait_group<STAGES - 2>();
        __syncthreads();
        if (ahead < steps) copy_weights(ahead, shared[writing]), copy_inputs(ahead, shared[writing]);
        cp_async_commit_group();
        add_stage<ROWS / 8>(totals, shared[reading], tile.count);
        writing = reading, reading = reading == STAGES - 1 ? 0 : reading + 1;
      }
      int strip = first + turn * WARPS * OWN;
#pragma unroll
      for (int i = 0; i < ROWS / 4; ++i) {
        int place = i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (place >= tile.count) break;
        Visit visit = visits[place];
        auto result = [&](int m, int channel) {
          float value = totals[m][i / 2][2 * channel + i % 2] * factor;
          if (!GATED) return value * visit.share;
          return value * sigmoid(value) * totals[TALL - OWN + m][i / 2][2 * channel + i % 2] * last_factor;
        };
        unsigned* home = out + long(visit.number) * (CHANNELS / 2) + strip * 8 + lane / 4;
#pragma unroll
        for (int m = 0; m < OWN; ++m)
          if (strip + m < STRIPS) home[8 * m] = cvt_bf16x2(result(m, 0), result(m, 1));
      }
    }
    if (GATED) {
      __syncthreads();
      if (threadIdx.x == 0) red_release_gpu(finished);
    }
  }
  if (!GATED && blockIdx.x == gridDim.x - 1) griddepcontrol_wait();  // Keeps the chain's order.
}
