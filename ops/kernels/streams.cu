// `read_streams` in one launch, for few rows and four residual streams. A cluster takes ROWS rows, and each of its
// blocks 512 channels of every stream. Those stay in registers from the projection until they are mixed.
//
// The cluster reduces only once: beside the projections it sums the dot product of each pair of streams, from which the
// norm of any mix follows. A ninth warp runs Sinkhorn's iterations while the others mix.
//
// The host defines ROWS (8 or 16), CLUSTER, RESIDENT (blocks on a multiprocessor), ITERATIONS, THREADS and
// SHARED_BYTES.
//
// Before it waits, it reads its weights.

#include "ptx.cu"

constexpr int STREAMS = 4;
constexpr int OUTPUTS = STREAMS * (2 + STREAMS);
constexpr int HIDDEN = 512 * CLUSTER;
constexpr int VECTORS = HIDDEN / 8;
constexpr int MIX_WARPS = 8;  // Lane 4g + t of one holds vectors t and t + 4 of its eight, in rows g and g + 8.
constexpr int HALVES = ROWS / 8, TILES = OUTPUTS / 8;
// The columns of a row's sums: the logits of the three kinds of `MixWeights`, then the streams' dot products.
enum { PRE = 0, POST = STREAMS, CARRY = 2 * STREAMS, PRODUCTS = OUTPUTS, COLUMNS = PRODUCTS + 12 };
constexpr int QUADS = COLUMNS / 4;

union Sums {
  float at[COLUMNS];
  Vector quads[QUADS];
};
struct Shared {
  union {
    Vector weights[STREAMS][2][TILES][32];  // Each lane's own.
    Sums sums[ROWS];
  } warps[MIX_WARPS];
  Sums block[ROWS], cluster[ROWS];
  Vector gain[8 * MIX_WARPS];
  float bases[OUTPUTS], scales[OUTPUTS];
  float amaxes[MIX_WARPS][ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == 32 * MIX_WARPS + 32 && ROWS * QUADS <= THREADS);
extern __shared__ Shared shared[];

// The column for the product of streams i and j, where j <= i.
__device__ constexpr int product(int i, int j) { return PRODUCTS + i * (i + 1) / 2 + j; }

template <int COUNT>
__device__ Vector sum_floats(const Vector (&terms)[COUNT]) {
  union {
    Vector bits;
    float at[4];
  } total = {}, term;
#pragma unroll
  for (int n = 0; n < COUNT; ++n) {
    term.bits = terms[n];
#pragma unroll
    for (int i = 0; i < 4; ++i) total.at[i] += term.at[i];
  }
  return total.bits;
}

using Rows = Vector[HALVES][STREAMS][2];

// Adds 32 channels of one stream's rows, times the same of eight other rows.
__device__ void add_gemm(float (&sums)[4], const Rows& x, int stream, int v, Vector other) {
  Vector upper = x[0][stream][v];
  Vector lower = HALVES == 2 ? x[HALVES - 1][stream][v] : Vector{};
#pragma unroll
  for (int w = 0; w < 4; w += 2)
    mma_m16n8k16(sums, {upper.words[w], lower.words[w], upper.words[w + 1], lower.words[w + 1]}, other.words[w],
                 other.words[w + 1]);
}

// Leaves a warp's sums where its weights were.
__device__ void project(const Rows& x) {
  auto& own = shared->warps[threadIdx.x / 32];
  int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  float projected[TILES][4] = {};
#pragma unroll
  for (int i = 0; i < 2 * STREAMS; ++i)
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      add_gemm(projected[tile], x, i / 2, i % 2, own.weights[i / 2][i % 2][tile][lane]);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2 * HALVES; ++i)
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) own.sums[g + i / 2 * 8].at[8 * tile + 2 * t + i % 2] = projected[tile][i];
#pragma unroll
  for (int half = 0; half < HALVES; ++half)
#pragma unroll
    for (int i = 0; i < STREAMS; ++i)
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        float products[4] = {};  // Of each row with each, of which the diagonal is wanted.
#pragma unroll
        for (int v = 0; v < 2; ++v) add_gemm(products, x, i, v, x[half][j][v]);
        if (t == g / 2) own.sums[g + 8 * half].at[product(i, j)] = g % 2 ? products[2 * half + 1] : products[2 * half];
      }
}

// One over the root mean square of all of a row's streams.
__device__ float inverse_rms(const Sums& sums, float eps) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) squares += sums.at[product(i, i)];
  return rsqrtf(squares * (1.f / (STREAMS * HIDDEN)) + eps);
}

__device__ float logit(const Sums& sums, int column, float factor) {
  return sums.at[column] * factor * shared->scales[column] + shared->bases[column];
}

// Divides each row of the matrix `carry[i][j] * own[i] * other[j]` by its sum plus `eps`. `divisors` are 1 / `own`.
template <bool TRANSPOSED>
__device__ void normalize(const float (&carry)[STREAMS][STREAMS], float* own, float* divisors, const float* other,
                          float eps) {
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) {
    divisors[i] *= eps;
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) divisors[i] += (TRANSPOSED ? carry[j][i] : carry[i][j]) * other[j];
    own[i] = rcp_approx(divisors[i]);
  }
}

// One thread writes a row's `Mix`.
__device__ void write_mix(const Sums& sums, float* posts, float* carries, float mix_eps, float norm_eps) {
  float factor = inverse_rms(sums, norm_eps), carry[STREAMS][STREAMS];
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) {
    float most = logit(sums, CARRY + STREAMS * i, factor), total = 0;
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) most = fmaxf(most, carry[i][j] = logit(sums, CARRY + STREAMS * i + j, factor));
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) total += carry[i][j] = exponential(carry[i][j] - most);
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) carry[i][j] = carry[i][j] * rcp_approx(total) + mix_eps;
  }
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) posts[i] = 2 * sigmoid(logit(sums, POST + i, factor));
  float by_row[] = {1, 1, 1, 1};
  float by_column[STREAMS];
  float row_divisors[] = {1, 1, 1, 1};
  float column_divisors[] = {1, 1, 1, 1};
  normalize<true>(carry, by_column, column_divisors, by_row, mix_eps);
#pragma unroll 1
  for (int n = 1; n < ITERATIONS; ++n) {
    normalize<false>(carry, by_row, row_divisors, by_column, mix_eps);
    normalize<true>(carry, by_column, column_divisors, by_row, mix_eps);
  }
#pragma unroll
  for (int i = 0; i < STREAMS; ++i)
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) carries[STREAMS * i + j] = by_row[i] * by_column[j] * carry[i][j];
}

// A thread's two vectors of one row's normed mix.
__device__ void mix(Vector (&normed)[2], const Vector (&x)[STREAMS][2], const Sums& sums, float mix_eps,
                    float norm_eps) {
  float factor = inverse_rms(sums, norm_eps), pre[STREAMS], squares = 0;
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) {
    pre[i] = sigmoid(logit(sums, PRE + i, factor)) + mix_eps;
#pragma unroll
    for (int j = 0; j <= i; ++j) squares += (i == j ? 1 : 2) * pre[i] * pre[j] * sums.at[product(i, j)];
  }
  factor = rsqrtf(fmaxf(squares, 0) * (1.f / HIDDEN) + norm_eps);
#pragma unroll
  for (int v = 0; v < 2; ++v) {
    Vector gain = shared->gain[threadIdx.x / 32 * 8 + 4 * v + threadIdx.x % 4];
    float mixed[8] = {};
#pragma unroll
    for (int c = 0; c < 8; ++c) {
#pragma unroll
      for (int i = 0; i < STREAMS; ++i) mixed[c] += pre[i] * factor * unpack_bf16(x[i][v].words[c / 2], c % 2);
      mixed[c] *= unpack_bf16(gain.words[c / 2], c % 2);
    }
#pragma unroll
    for (int w = 0; w < 4; ++w) normed[v].words[w] = cvt_bf16x2(mixed[2 * w], mixed[2 * w + 1]);
  }
}

__device__ float row_amax(const Vector (&x)[2]) {
  float amax = 1e-10f;
#pragma unroll
  for (int c = 0; c < 16; ++c) amax = fmaxf(amax, fabsf(unpack_bf16(x[c / 8].words[c / 2 % 4], c % 2)));
#pragma unroll
  for (int step = 1; step < 4; step *= 2) amax = fmaxf(amax, __shfl_xor_sync(FULL_MASK, amax, step));
  return amax;
}

__device__ unsigned long long quantized(Vector x, float factor) {
  unsigned long long codes = 0;
#pragma unroll
  for (int w = 0; w < 4; ++w)
    codes |= 1ull * cvt_e4m3x2(unpack_bf16(x.words[w], 0) * factor, unpack_bf16(x.words[w], 1) * factor) << 16 * w;
  return codes;
}

// `codes` and `code_scales` may be null.
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, RESIDENT)
    read_streams(const Vector* streams, const Vector* projection, const float* bases, const float* scales,
                 const Vector* gain, Vector* values, unsigned long long* codes, float* code_scales, float* posts,
                 float* carries, int rows, float mix_eps, float norm_eps) {
  Shared& s = shared[0];
  int warp = __shfl_sync(FULL_MASK, threadIdx.x / 32, 0);  // The compiler then knows that no warp diverges.
  int lane = threadIdx.x % 32, g = lane / 4;
  int rank = blockIdx.x % CLUSTER;
  int first_row = blockIdx.x / CLUSTER * ROWS;
  int column = (rank * MIX_WARPS + warp) * 8 + lane % 4;  // A mixer's first vector.
  griddepcontrol_launch_dependents();
  if (warp < MIX_WARPS) {
#pragma unroll
    for (int i = 0; i < 2 * STREAMS; ++i)
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile)
        cp_async_cg(
            &s.warps[warp].weights[i / 2][i % 2][tile][lane],
            projection + (g * STREAMS * VECTORS + column) + ((8 * tile * STREAMS + i / 2) * VECTORS + i % 2 * 4));
    if (threadIdx.x < 8 * MIX_WARPS) cp_async_cg(s.gain + threadIdx.x, gain + rank * 8 * MIX_WARPS + threadIdx.x);
  } else if (lane < OUTPUTS) {
    s.bases[lane] = bases[lane];
    s.scales[lane] = scales[min(lane / STREAMS, 2)];
  }
  cp_async_commit_group();
  griddepcontrol_wait();

  Rows x;
  if (warp < MIX_WARPS) {
#pragma unroll
    for (int i = 0; i < 2 * STREAMS; ++i)
#pragma unroll
      for (int half = 0; half < HALVES; ++half)  // Spare lanes repeat the last row.
        x[half][i / 2][i % 2] = (streams + (min(first_row + g + 8 * half, rows - 1) * STREAMS * VECTORS +
                                            column))[i / 2 * VECTORS + i % 2 * 4];
  }
  __syncthreads();  // Without it, the assembler saves registers by making some of those loads wait for others.
  cp_async_wait_group<0>();
  if (warp < MIX_WARPS) project(x);
  __syncthreads();

  int row = threadIdx.x / QUADS, quad = threadIdx.x % QUADS;
  if (row < ROWS) {
    Vector terms[MIX_WARPS];
#pragma unroll
    for (int n = 0; n < MIX_WARPS; ++n) terms[n] = s.warps[n].sums[row].quads[quad];
    s.block[row].quads[quad] = sum_floats(terms);
  }
  barrier_cluster_relaxed();
  bool writes_mix = row % CLUSTER == rank;
  if (row < ROWS && (writes_mix || 4 * quad == PRE || 4 * quad >= PRODUCTS)) {
    Vector terms[CLUSTER];
#pragma unroll
    for (int n = 0; n < CLUSTER; ++n) terms[n] = ld_shared_cluster(s.block[row].quads + quad, n);
    s.cluster[row].quads[quad] = sum_floats(terms);
  }
  __syncthreads();
  barrier_cluster_arrive_relaxed();  // No block may end while another reads its sums.

  if (warp == MIX_WARPS) {
    if (codes) bar_arrive<1, THREADS>();
    row = lane * CLUSTER + rank;
    if (row < ROWS && first_row + row < rows)
      write_mix(s.cluster[row], posts + (first_row + row) * STREAMS, carries + (first_row + row) * STREAMS * STREAMS,
                mix_eps, norm_eps);
    __syncwarp();
  } else {
    Vector normed[HALVES][2];
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      row = g + 8 * half;
      mix(normed[half], x[half], s.cluster[row], mix_eps, norm_eps);
#pragma unroll
      for (int v = 0; v < 2; ++v)
        if (first_row + row < rows) values[(first_row + row) * VECTORS + column + 4 * v] = normed[half][v];
    }
    if (codes) {  // Two warps share a scale.
#pragma unroll
      for (int half = 0; half < HALVES; ++half) s.amaxes[warp][g + 8 * half] = row_amax(normed[half]);
      bar_sync<1, THREADS>();
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        row = g + 8 * half;
        float scale = fmaxf(s.amaxes[warp][row], s.amaxes[warp ^ 1][row]) / 448;
        float inverse = 1 / scale;
#pragma unroll
        for (int v = 0; v < 2; ++v)
          if (first_row + row < rows)
            codes[(first_row + row) * VECTORS + column + 4 * v] = quantized(normed[half][v], inverse);
        if (first_row + row < rows && column % 16 == 0) code_scales[column / 16 * rows + first_row + row] = scale;
      }
    }
  }
  barrier_cluster_wait();
}
