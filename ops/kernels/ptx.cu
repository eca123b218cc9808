// The PTX that kernels use, each instruction in a wrapper of its name. No other .cu file has inline assembly.
// The tests' emulator has its own version of each wrapper that it runs.

#ifndef PTX_CU
#define PTX_CU

struct alignas(16) Vector {  // What one thread loads or stores at once.
  unsigned words[4];
};
struct alignas(64) TensorMap {  // See tensor_map.py.
  char opaque[128];
};
constexpr unsigned FULL_MASK = 0xffffffff;

// Waits for other threads of this GPU. If they have stopped making progress, the process ends and does not hang.
template <int SLEEP_NS = 0, class Condition>
__device__ void wait_or_trap(Condition holds) {
  for (int tries = 0; !holds(); ++tries) {
    if (tries == 1 << 26) __trap();
    if (SLEEP_NS) __nanosleep(SLEEP_NS);
  }
}

#ifdef __CUDACC__
// The address of shared memory as instructions take it.
__device__ unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }

__device__ void griddepcontrol_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
__device__ void griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ unsigned long long globaltimer() {
  unsigned long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds)::"memory");
  return nanoseconds;
}

// ---- Memory that other GPUs (sys) or other blocks (gpu) read and write meanwhile ----

#define WORDS(as, v) as(v.words[0]), as(v.words[1]), as(v.words[2]), as(v.words[3])
__device__ Vector ld_relaxed_sys(const Vector* at) {
  Vector v;
  asm volatile("ld.relaxed.sys.global.v4.b32 {%0,%1,%2,%3}, [%4];" : WORDS("=r", v) : "l"(at) : "memory");
  return v;
}
__device__ unsigned ld_relaxed_sys(const unsigned* at) {
  unsigned word;
  asm volatile("ld.relaxed.sys.global.b32 %0, [%1];" : "=r"(word) : "l"(at) : "memory");
  return word;
}
__device__ void st_relaxed_sys(void* at, Vector v) {
  asm volatile("st.relaxed.sys.global.v4.b32 [%4], {%0,%1,%2,%3};" ::WORDS("r", v), "l"(at) : "memory");
}
__device__ void st_relaxed_sys(void* at, unsigned word) {
  asm volatile("st.relaxed.sys.global.b32 [%1], %0;" ::"r"(word), "l"(at) : "memory");
}
__device__ void multimem_st(void* at, Vector v) {  // Has never run: it needs several GPUs on an NVSwitch.
  asm volatile("multimem.st.relaxed.sys.global.v4.bf16x2 [%4], {%0,%1,%2,%3};" ::WORDS("r", v), "l"(at) : "memory");
}
__device__ unsigned ld_acquire_sys(const unsigned* at) {
  unsigned word;
  asm volatile("ld.acquire.sys.global.b32 %0, [%1];" : "=r"(word) : "l"(at) : "memory");
  return word;
}
__device__ void st_release_sys(unsigned* at, unsigned word) {
  asm volatile("st.release.sys.global.b32 [%0], %1;" ::"l"(at), "r"(word) : "memory");
}
__device__ int ld_acquire_gpu(const int* at) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}
// These add 1.
__device__ void red_release_gpu(int* at) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(at) : "memory");
}
__device__ void red_release_gpu(int* at, bool condition) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p red.release.gpu.global.add.s32 [%0], 1; }" ::"l"(at),
               "r"(int(condition))
               : "memory");
}

// ---- Clusters ----

__device__ void barrier_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// It orders shared memory alone, which is far quicker. A full fence would wait for writes to other GPUs to land.
__device__ void barrier_cluster_relaxed() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
// A barrier in two halves, which orders no writes.
__device__ void barrier_cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ void barrier_cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// The address of the same place in the shared memory of a block of the cluster.
__device__ unsigned mapa(const volatile void* at, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(const_cast<const void*>(at))), "r"(rank));
  return address;
}
// The word at the same place as `mine` in a block of the cluster.
__device__ int ld_shared_cluster(const int* mine, int rank) {
  int value;
  asm volatile("{ .reg .u32 at; mapa.shared::cluster.u32 at, %1, %2; ld.shared::cluster.b32 %0, [at]; }"
               : "=r"(value) : "r"(shared_address(mine)), "r"(rank) : "memory");
  return value;
}
__device__ Vector ld_shared_cluster(const Vector* mine, int rank) {
  Vector v;
  asm volatile("ld.shared::cluster.v4.b32 {%0,%1,%2,%3}, [%4];" : WORDS("=r", v) : "r"(mapa(mine, rank)) : "memory");
  return v;
}
__device__ void st_shared_cluster(unsigned address, int value) {
  asm volatile("st.relaxed.cluster.shared::cluster.s32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

// ---- Asynchronous copies ----

__device__ void cp_async_cg(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
// Starts to copy 4 or 16 bytes into shared memory. Where not `live`, it reads nothing and writes zeros.
template <int BYTES> __device__ void cp_async(unsigned to, const void* from, bool live = true) {
  if (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(live ? 16 : 0) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(live ? 4 : 0) : "memory");
}
template <int BYTES> __device__ void cp_async_ca(unsigned to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(BYTES) : "memory");
}
__device__ void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
__device__ void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> __device__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
__device__ void cp_async_bulk_prefetch_l2(const void* first, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes) : "memory");
}
__device__ void prefetch_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at) : "memory"); }

// Not an instruction: it hides where a pointer came from, so the compiler keeps no register for each offset.
template <class T> __device__ T* untraced(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// ---- Arithmetic ----

__device__ float ex2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ float lg2_approx(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Without the standard functions' care for subnormal numbers.
__device__ float exponential(float x) { return ex2_approx(x * 1.44269504f); }
__device__ float sigmoid(float x) { return rcp_approx(1 + exponential(-x)); }

// Both numbers of a pair of bfloat16 times a bfloat16 `factor`.
__device__ unsigned mul_bf16x2(unsigned pair, unsigned short factor) {
  asm("{ .reg .b32 s; mov.b32 s, {%1, %1}; mul.rn.bf16x2 %0, %0, s; }" : "+r"(pair) : "h"(factor));
  return pair;
}

// The low (0) or high (1) number of a pair of bfloat16.
__device__ float unpack_bf16(unsigned pair, int which) {
  return __uint_as_float(which ? pair & 0xffff0000 : pair << 16);
}
__device__ unsigned cvt_bf16x2(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
// What float16 cannot hold becomes its largest number, not infinity.
__device__ unsigned cvt_satfinite_f16x2(float low, float high) {
  unsigned pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
__device__ unsigned cvt_e4m3x2(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}
__device__ void cvt_f32_e4m3x2(unsigned short codes, float& low, float& high) {
  asm("{ .reg .b32 x; .reg .b16 a, b; cvt.rn.f16x2.e4m3x2 x, %2; mov.b32 {a, b}, x;"
      " cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(low), "=f"(high)
      : "h"(codes));
}
// Four FP8 codes as two pairs of float16, which takes two instructions where bfloat16 takes many.
__device__ void cvt_f16x2_e4m3x2(unsigned codes, unsigned& low, unsigned& high) {
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b; }"
      : "=r"(low), "=r"(high) : "r"(codes));
}

// ---- Shared memory ----

__device__ void ld_shared(unsigned (&x)[2], unsigned at) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(x[0]), "=r"(x[1]) : "r"(at) : "memory");
}
__device__ void ld_shared(unsigned (&x)[4], unsigned at) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(at)
               : "memory");
}

// Four 8 x 8 matrices of 16-bit numbers. Each lane gives the address of one of their 32 rows.
__device__ void ldmatrix_x4(unsigned* x, unsigned at) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(at) : "memory");
}
__device__ void ldmatrix_x4_trans(unsigned* x, unsigned at) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(at) : "memory");
}
__device__ void stmatrix_x2_trans(unsigned at, unsigned first, unsigned second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(at), "r"(first), "r"(second)
               : "memory");
}
__device__ void stmatrix_x4(unsigned at, const unsigned* x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(x[0]), "r"(x[1]),
               "r"(x[2]), "r"(x[3])
               : "memory");
}

// ---- Barriers ----

// Barriers among some of a block's warps. Barrier 0 is that of `__syncthreads`.
template <int BARRIER, int COUNT> __device__ void bar_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(COUNT) : "memory");
}
template <int COUNT> __device__ void bar_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}
template <int BARRIER, int COUNT> __device__ void bar_arrive() {
  asm volatile("bar.arrive %0, %1;" ::"n"(BARRIER), "n"(COUNT) : "memory");
}
template <int BARRIER, int COUNT> __device__ bool bar_red_or(bool vote) {
  int any;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(any) : "r"(int(vote)), "n"(BARRIER), "n"(COUNT) : "memory");
  return any;
}

struct alignas(8) Mbarrier {
  unsigned long long state;
};
__device__ void mbarrier_init(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}
// The condition is a predicate, since a branch among `wgmma`s makes the assembler run them one at a time.
__device__ void mbarrier_arrive(Mbarrier& barrier, bool condition) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(shared_address(&barrier)),
      "r"(int(condition))
      : "memory");
}
__device__ void mbarrier_arrive_expect_tx(Mbarrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}
// Blocks until the phase with this parity is over.
__device__ void mbarrier_wait(Mbarrier& barrier, int parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(shared_address(&barrier)), "r"(parity) : "memory");
}
__device__ void mbarrier_arrive_cluster(unsigned address, bool condition) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(address),
               "r"(int(condition)) : "memory");
}
// Arrives once this thread's earlier `cp_async`s have landed.
__device__ void cp_async_mbarrier_arrive_noinc(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}
// Whether the phase with this parity is over. The first never blocks, and the second may for a while.
__device__ bool mbarrier_test_wait(Mbarrier& barrier, int parity) {
  int over;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
               : "=r"(over) : "r"(shared_address(&barrier)), "r"(parity) : "memory");
  return over;
}
__device__ bool mbarrier_try_wait(Mbarrier& barrier, int parity) {
  int over;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
               : "=r"(over) : "r"(shared_address(&barrier)), "r"(parity) : "memory");
  return over;
}

// ---- Tensor maps ----

__device__ void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
// A policy for data that is read once, which then leaves the rest of L2 alone.
__device__ unsigned long long createpolicy_evict_first() {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
// Starts to copy the box at (x, y, z, w) into shared memory. Its bytes count towards `barrier`.
__device__ void cp_async_bulk_tensor_4d(void* to, const TensorMap& map, int x, int y, int z, int w, Mbarrier& barrier,
                                        unsigned long long policy) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)), "l"(&map), "r"(x), "r"(y), "r"(z),
               "r"(w), "r"(shared_address(&barrier)), "l"(policy) : "memory");
}
#define CP_ASYNC_BULK_TENSOR_5D(modifier, operand) \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" modifier \
               " [%0], [%1, {%2, %3, %3, %3, %4}], [%5]" operand ";" ::"r"(shared_address(to)), "l"(&map), "r"(first), \
               "r"(0), "r"(last), "r"(shared_address(&barrier)), "h"((unsigned short)3) : "memory")
// The same for the box at (first, 0, 0, 0, last). With MULTICAST it lands in both blocks of a cluster of two.
template <bool MULTICAST>
__device__ void cp_async_bulk_tensor_5d(void* to, const TensorMap& map, int first, int last, Mbarrier& barrier) {
  if (MULTICAST) CP_ASYNC_BULK_TENSOR_5D(".multicast::cluster", ", %6");
  else CP_ASYNC_BULK_TENSOR_5D("", "");
}

// ---- Registers ----

template <int REGISTERS> __device__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> __device__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// ---- Tensor cores ----

// `type` is "bf16" or "f16". It is a macro for attention.cu, whose machine code changes if it calls a function.
#define MMA_M16N8K16(type, total0, total1, total2, total3, a, b0, b1) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(total0), "+f"(total1), "+f"(total2), "+f"(total3) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// A warp adds a [16, 16] times b [16, 8] to total, in bfloat16. Lane 4g + t holds rows g and g + 8 of a and of total,
// column g of b, and columns 2t and 2t + 1 of total. The kernels' `g` and `t` are these: the PTX manual's groupID and
// threadID_in_group. The inner dimension may be in any order in which a[0, 1] match b0, and a[2, 3] match b1.
__device__ void mma_m16n8k16(float (&total)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  MMA_M16N8K16("bf16", total[0], total[1], total[2], total[3], a, b0, b1);
}

// Makes this thread's writes to shared memory visible to `wgmma`.
__device__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> __device__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Not an instruction: it keeps the compiler from moving arithmetic on accumulators across this point.
template <int N> __device__ void fence_operands(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// A slab is a matrix in shared memory whose rows are 128 bytes long, in the 128-byte swizzle of `wgmma` and TMA.
// This is where a row's n-th 16 bytes lie in one.
__device__ unsigned swizzled(unsigned row, unsigned chunk) { return row * 128 + (chunk ^ row % 8) * 16; }
__device__ unsigned long long wgmma_descriptor(unsigned address) {
  return 1ull << 62 | 64ull << 32 | 64 << 16 | address / 16 % (1 << 14);
}

#define WGMMA_LIST_N32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_LIST_N48 WGMMA_LIST_N32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WGMMA_LIST_N64 WGMMA_LIST_N48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_SUMS_8(how, i) \
  how(sums[i]), how(sums[i + 1]), how(sums[i + 2]), how(sums[i + 3]), \
  how(sums[i + 4]), how(sums[i + 5]), how(sums[i + 6]), how(sums[i + 7])
#define WGMMA_M64N64K16(type, how, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type \
               " {" WGMMA_LIST_N64 "}, " operands ";" \
               : WGMMA_SUMS_8(how, 0), WGMMA_SUMS_8(how, 8), WGMMA_SUMS_8(how, 16), WGMMA_SUMS_8(how, 24) \
               : __VA_ARGS__ : "memory")
#define WGMMA_FROM_REGISTERS(type, how, accumulate) \
  WGMMA_M64N64K16(type, how, "{%32, %33, %34, %35}, %36, " accumulate ", 1, 1, %37", \
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(TRANSPOSED)))

// A warpgroup starts a [64, 16] from registers times b [16, 64] from a slab, in float16 if HALF and otherwise in
// bfloat16. The slab's rows are b's columns, or if TRANSPOSED its rows.
template <bool HALF, bool TRANSPOSED>
__device__ void wgmma_m64n64k16(float* sums, const unsigned* a, unsigned long long b, bool accumulate = true) {
  if (HALF && accumulate) WGMMA_FROM_REGISTERS("f16", "+f", "1");
  else if (HALF) WGMMA_FROM_REGISTERS("f16", "=f", "0");
  else if (accumulate) WGMMA_FROM_REGISTERS("bf16", "+f", "1");
  else WGMMA_FROM_REGISTERS("bf16", "=f", "0");
}
// The same in bfloat16, with a's rows the rows of another slab.
__device__ void wgmma_m64n64k16(float* sums, unsigned long long a, unsigned long long b, bool accumulate = true) {
  if (accumulate) WGMMA_M64N64K16("bf16", "+f", "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b));
  else WGMMA_M64N64K16("bf16", "=f", "%32, %33, 0, 1, 1, 0, 0", "l"(a), "l"(b));
}

#define WGMMA_SUMS_4(i) "+f"(*sums[i]), "+f"(*sums[i + 1]), "+f"(*sums[i + 2]), "+f"(*sums[i + 3])
#define WGMMA_M64K16(n, type) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" WGMMA_LIST_N##n "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;" \
               : WGMMA_SUMS_4(0), WGMMA_SUMS_4(4), WGMMA_SUMS_4(8), WGMMA_SUMS_4(12), WGMMA_SUMS_4(16), \
                 WGMMA_SUMS_4(20), WGMMA_SUMS_4(24), WGMMA_SUMS_4(28) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory")

// A warpgroup starts to add a [64, 16] from registers times the transpose of b [N, 16] from a slab, in float16 if HALF
// and otherwise in bfloat16. `sums` points to N / 2 accumulators, and then to unused floats, which give the other
// operands the same numbers for every N.
template <int N, bool HALF> __device__ void wgmma_m64k16(float* (&sums)[32], const unsigned* a, unsigned long long b) {
  static_assert(N == 32 || N == 48 || N == 64);
  if constexpr (N == 32 && HALF) WGMMA_M64K16(32, "f16");
  else if constexpr (N == 32) WGMMA_M64K16(32, "bf16");
  else if constexpr (N == 48 && HALF) WGMMA_M64K16(48, "f16");
  else if constexpr (N == 48) WGMMA_M64K16(48, "bf16");
  else if constexpr (HALF) WGMMA_M64K16(64, "f16");
  else WGMMA_M64K16(64, "bf16");
}

// A warpgroup starts to add a [64, 32] times the transpose of b, [8, 32] or [32, 32]. Both are FP8, in slabs.
__device__ void wgmma_m64k32_e4m3(float (&sums)[4], unsigned long long a, unsigned long long b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0, %1, %2, %3}, %4, %5, 1, 1, 1;"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "l"(a), "l"(b) : "memory");
}
__device__ void wgmma_m64k32_e4m3(float (&sums)[16], unsigned long long a, unsigned long long b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3 "
               "{" WGMMA_LIST_N32 "}, %16, %17, 1, 1, 1;"
               : WGMMA_SUMS_8("+f", 0), WGMMA_SUMS_8("+f", 8) : "l"(a), "l"(b) : "memory");
}

#define WGMMA_M64N128K32_E4M3(offset, accumulate) \
  "add.u32 low, %64, " #offset "; mov.b64 a, {low, 0x40000040};" \
  "add.u32 low, %65, " #offset "; mov.b64 b, {low, 0x40000040};" \
  "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" WGMMA_LIST_N64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, a, b, " #accumulate ", 1, 1;"

// A warpgroup starts sums = a [64, 128] times the transpose of b [128, 128]: a fence, four `wgmma`s and their commit.
// Both are FP8, in slabs, and are given as addresses in units of 16 bytes.
__device__ void wgmma_m64n128k32_e4m3_x4(float (&sums)[64], unsigned a, unsigned b) {
  asm volatile("{ .reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned;"
               WGMMA_M64N128K32_E4M3(0, 0) WGMMA_M64N128K32_E4M3(2, 1)
               WGMMA_M64N128K32_E4M3(4, 1) WGMMA_M64N128K32_E4M3(6, 1)
               "wgmma.commit_group.sync.aligned; }"
               : WGMMA_SUMS_8("+f", 0), WGMMA_SUMS_8("+f", 8), WGMMA_SUMS_8("+f", 16), WGMMA_SUMS_8("+f", 24),
                 WGMMA_SUMS_8("+f", 32), WGMMA_SUMS_8("+f", 40), WGMMA_SUMS_8("+f", 48), WGMMA_SUMS_8("+f", 56)
               : "r"(a), "r"(b) : "memory");
}
#endif
#endif
