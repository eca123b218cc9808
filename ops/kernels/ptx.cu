// PTX that kernels share. tests/ops/ptx.h has the same for the CPU.

struct alignas(16) Four {
  unsigned at[4];
};
constexpr unsigned WARP = 0xffffffff;

#ifdef __CUDACC__
__device__ void release() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
__device__ void wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ void prefetch(const void* first, int size) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(size) : "memory");
}

// Starts to copy 16 bytes into shared memory.
__device__ void copy(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(to))), "l"(from)
               : "memory");
}
__device__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LEFT>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
}

// Without the standard functions' care for subnormal numbers.
__device__ float exponential(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}
__device__ float sigmoid(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + exponential(-x)));
  return x;
}

// A pair of bfloat16, and one of its halves.
__device__ unsigned rounded(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
__device__ float half_of(unsigned pair, int which) { return __uint_as_float(which ? pair & 0xffff0000 : pair << 16); }

__device__ unsigned short rounded_fp8(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

// A warp adds a [16, 16] times b [16, 8] to total. Lane 4g + t holds lines g and g + 8 of a and of total, column g of
// b, and columns 2t and 2t + 1 of total. The depth may be in any order in which a[0, 1] match b0, and a[2, 3] b1.
__device__ void multiply(float (&total)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(total[0]), "+f"(total[1]), "+f"(total[2]), "+f"(total[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif
