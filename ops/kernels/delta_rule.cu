// What the kernels of Gated DeltaNet and KDA share. A warp holds one head's row, with four channels in each lane.
// deltanet.py explains the algorithm and its terms. The host defines CHUNK.

#include "ptx.cu"

constexpr int DIM = 128;  // A head's channels.

struct alignas(8) Bf16x4 {
  unsigned at[2];
};
struct alignas(16) Float4 {
  float at[4];
};

__device__ Float4 widened(Bf16x4 x) {
  return {unpack_bf16(x.at[0], 0), unpack_bf16(x.at[0], 1), unpack_bf16(x.at[1], 0), unpack_bf16(x.at[1], 1)};
}
__device__ Bf16x4 narrowed(Float4 x) { return {cvt_bf16x2(x.at[0], x.at[1]), cvt_bf16x2(x.at[2], x.at[3])}; }

__device__ void add(Float4& total, Float4 x, float factor) {
#pragma unroll
  for (int i = 0; i < 4; ++i) total.at[i] += x.at[i] * factor;
}

__device__ float warp_dot(Float4 x, Float4 y) {
  float sum = x.at[0] * y.at[0] + x.at[1] * y.at[1] + x.at[2] * y.at[2] + x.at[3] * y.at[3];
#pragma unroll
  for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(FULL_MASK, sum, step);
  return sum;
}

// One over the root of: the sum of the warp's squares times `factor`, plus `eps`.
__device__ float inverse_norm(Float4 x, float factor, float eps) { return rsqrtf(warp_dot(x, x) * factor + eps); }

// How many of `count` pending rows stay pending: all, if a group fits after them.
__device__ int count_still_pending(int count, int group) { return count + group <= CHUNK ? count : 0; }

// The layout of `Terms`: the number of parts, an element's bytes, and the strides in elements.
template <int PARTS, int BYTES, int ROW, int PART>
struct Terms {
  static __device__ float total(const char* terms, int row, int channel) {
    float total = 0;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const char* at = terms + (row * ROW + channel) * BYTES + part * PART * BYTES;
      total += BYTES == 4 ? *(const float*)at : unpack_bf16(*(const unsigned short*)at, 0);
    }
    return total;
  }

  // Of four neighbouring channels.
  static __device__ Float4 total4(const char* terms, int row, int channel) {
    Float4 total;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      const char* at = terms + (row * ROW + channel) * BYTES + part * PART * BYTES;
      Float4 term = BYTES == 4 ? *(const Float4*)at : widened(*(const Bf16x4*)at);
      if (part) add(term, total, 1);
      total = term;
    }
    return total;
  }

  // The same in the model's dtype.
  static __device__ Bf16x4 rounded4(const char* terms, int row, int channel) {
    if (PARTS == 1 && BYTES == 2) return *(const Bf16x4*)(terms + (row * ROW + channel) * BYTES);
    return narrowed(total4(terms, row, channel));
  }
};

// KDA's up projection of 16 channels for 8 rows. Lane 4g + t has every fourth vector, from t on, of the weights of
// channels 2g and 2g + 1, and points to row g. It gets rows 2t and 2t + 1 of its first channel, and then of its second.
__device__ void project(float (&sums)[4], const Vector (&weights)[2][DIM / 32], const Vector* low_rank) {
#pragma unroll
  for (int i = 0; i < DIM / 32; ++i) {
    Vector even = weights[0][i];
    Vector odd = weights[1][i];
    Vector x = low_rank[4 * i + threadIdx.x % 4];
#pragma unroll
    for (int w = 0; w < 4; w += 2)
      mma_m16n8k16(sums, {even.words[w], odd.words[w], even.words[w + 1], odd.words[w + 1]}, x.words[w],
                   x.words[w + 1]);
  }
}

// SiLU of the causal convolution, for the last row of `window`.
template <int COUNT>
__device__ Float4 convolved(const Bf16x4* window, const Bf16x4 (&taps)[COUNT]) {
  Float4 total = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int tap = 0; tap < COUNT; ++tap) total.at[i] += widened(window[tap]).at[i] * widened(taps[tap]).at[i];
    total.at[i] *= sigmoid(total.at[i]);
  }
  return total;
}

// Writes one head of one row into an `Activation` of `rows` rows, whose `codes` and `scales` may be null.
__device__ void store_activation(Bf16x4* values, unsigned* codes, float* scales, Float4 x, int row, int head,
                                 int rows) {
  int lane = threadIdx.x % 32, at = (row * HEADS + head) * (DIM / 4) + lane;
  x = widened(values[at] = narrowed(x));
  if (!codes) return;
  float amax = 1e-10f;
#pragma unroll
  for (int i = 0; i < 4; ++i) amax = fmaxf(amax, fabsf(x.at[i]));
#pragma unroll
  for (int step = 1; step < 32; step *= 2) amax = fmaxf(amax, __shfl_xor_sync(FULL_MASK, amax, step));
  float scale = amax / 448, inverse = 1 / scale, *v = x.at;
  codes[at] = cvt_e4m3x2(v[0] * inverse, v[1] * inverse) | cvt_e4m3x2(v[2] * inverse, v[3] * inverse) << 16;
  if (lane == 0) scales[head * rows + row] = scale;
}
