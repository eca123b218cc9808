// Just enough of CUDA to run a kernel on one CPU thread. Each CUDA thread is a coroutine. A warp or a block runs as far
// ahead of the others as its barriers allow, so that a missing barrier gives wrong results.
#include <algorithm>
#include <cmath>
#include <csetjmp>
#include <cstring>
#include <numeric>
#include <ucontext.h>

#define __device__
#define __global__
#define __shared__
#define __forceinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __ldcg *
#define __nanosleep (void)
#define __trap __builtin_trap
#ifndef CLUSTER
#define CLUSTER 1
#endif

using std::max, std::min;
struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;
alignas(16) char shared_memory[SHARED_BYTES] __asm__("shared");  // The running block's.

namespace emulator {
enum Stop { WARP, BLOCK, PEERS, END } stop;
struct Thread {
  jmp_buf paused;
  bool started;
  char stack[16 << 10];
} threads[CLUSTER][THREADS];
jmp_buf scheduler;
char parked[CLUSTER][SHARED_BYTES];
unsigned offered[32], exchanged[32];
// The calling convention passes floats apart from ints and pointers, so one type can call every kernel.
struct Rest {
  long at[18];
};
using Kernel = void (*)(long, long, long, long, long, long, Rest, float, float);
Kernel kernel;
const long* args;
const float* reals;

Thread& current() { return threads[blockIdx.x % CLUSTER][threadIdx.x]; }

void pause(Stop why) {
  stop = why;
  if (!_setjmp(current().paused)) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    const long* a = args;
    kernel(a[0], a[1], a[2], a[3], a[4], a[5], *(Rest*)(a + 6), reals[0], reals[1]);
    pause(END);
  }
}

void resume() {
  if (_setjmp(scheduler)) return;
  if (current().started) _longjmp(current().paused, 1);
  static ucontext_t context;
  current().started = true;
  getcontext(&context);
  context.uc_stack.ss_sp = current().stack, context.uc_stack.ss_size = sizeof current().stack;
  makecontext(&context, serve, 0);
  setcontext(&context);
}

// Runs the block to its next cluster barrier, or its end.
void run_block(bool upwards) {
  char* own = parked[blockIdx.x % CLUSTER];
  memcpy(shared_memory, own, SHARED_BYTES);
  do {
    for (int turn = 0; turn < THREADS; turn += 32) {
      unsigned first = upwards ? turn : THREADS - 32 - turn;
      do {
        for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) resume();
        memcpy(exchanged, offered, sizeof offered);
      } while (stop == WARP);
    }
  } while (stop == BLOCK);
  stop == END ? memset(own, 0x55, SHARED_BYTES) : memcpy(own, shared_memory, SHARED_BYTES);
}

const unsigned* exchange(unsigned x) {
  offered[threadIdx.x % 32] = x;
  pause(WARP);
  return exchanged;
}

extern "C" void run(Kernel function, int blocks, const long* integers, const float* floats) {
  kernel = function, args = integers, reals = floats, gridDim.x = blocks;
  memset(parked, 0x55, sizeof parked);
  for (int first = 0; first < blocks; first += CLUSTER) {
    bool upwards = first / CLUSTER % 2;
    do {
      for (int turn = 0; turn < CLUSTER; ++turn) {
        blockIdx.x = first + (upwards ? turn : CLUSTER - 1 - turn);
        run_block(upwards);
      }
    } while (stop == PEERS);
  }
}
}  // namespace emulator

void __syncwarp() { emulator::pause(emulator::WARP); }
void __syncthreads() { emulator::pause(emulator::BLOCK); }
template <class T>
T __shfl_sync(unsigned, T x, int lane) {
  static_assert(sizeof x == 4);
  return ((T*)emulator::exchange(*(unsigned*)&x))[lane];
}
float __shfl_xor_sync(unsigned all, float x, int step) { return __shfl_sync(all, x, threadIdx.x % 32 ^ step); }
unsigned __shfl_up_sync(unsigned, unsigned x, unsigned step) {
  unsigned lane = threadIdx.x % 32;
  return emulator::exchange(x)[lane < step ? lane : lane - step];
}
int __reduce_add_sync(unsigned, int x) {
  const unsigned* lanes = emulator::exchange(x);
  return std::accumulate(lanes, lanes + 32, 0u);
}
float rsqrtf(float x) { return 1 / sqrtf(x); }
void atomicAdd(int* at, int x) { *at += x; }
int __popc(unsigned x) { return __builtin_popcount(x); }
int __ffs(unsigned x) { return __builtin_ffs(x); }
unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}

// What the kernels write in PTX.
void griddepcontrol_launch_dependents() {}
void griddepcontrol_wait() {}
void sync_cluster() { emulator::pause(CLUSTER > 1 ? emulator::PEERS : emulator::BLOCK); }
int read_peer(const int* mine, int block) {
  if (block == blockIdx.x % CLUSTER) return *mine;
  return *(int*)(emulator::parked[block] + ((char*)mine - shared_memory));
}
