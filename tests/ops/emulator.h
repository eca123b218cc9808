// Just enough of CUDA to run a kernel on one CPU thread. Each CUDA thread is a coroutine, and a warp runs as far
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
#define __launch_bounds__(...)
#define asm(...)

using std::max, std::min;
struct alignas(16) int4 {
  int x, y, z, w;
};
struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;
alignas(16) char shared_memory[SHARED_BYTES] __asm__("shared");

namespace emulator {
enum Stop { WARP, BLOCK, END } stop;
jmp_buf scheduler, threads[THREADS];
char stacks[THREADS][16 << 10];
unsigned offered[32], exchanged[32];
void (*kernel)(...);
const long* args;

void pause(Stop why) {
  stop = why;
  if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

void thread() {
  for (;;) {
    pause(END);
    kernel(args[0], args[1], args[2], args[3], args[4], args[5], args[6], args[7], args[8], args[9], args[10], args[11]);
  }
}

void resume() {
  static bool started[THREADS];
  static ucontext_t context;
  if (!started[threadIdx.x] && !_setjmp(scheduler)) {
    started[threadIdx.x] = true;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[threadIdx.x], context.uc_stack.ss_size = sizeof stacks[0];
    makecontext(&context, thread, 0);
    setcontext(&context);
  }
  if (!_setjmp(scheduler)) _longjmp(threads[threadIdx.x], 1);
}

const unsigned* exchange(unsigned x) {
  offered[threadIdx.x % 32] = x;
  pause(WARP);
  return exchanged;
}

extern "C" void run(void (*function)(...), int blocks, const long* twelve_args) {
  kernel = function, args = twelve_args, gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    memset(shared_memory, 0x55, SHARED_BYTES);
    do {
      for (int turn = 0; turn < THREADS; turn += 32) {
        unsigned first = blockIdx.x % 2 ? turn : THREADS - 32 - turn;
        do {
          for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) resume();
          memcpy(exchanged, offered, sizeof offered);
        } while (stop == WARP);
      }
    } while (stop == BLOCK);
  }
}
}  // namespace emulator

void __syncthreads() { emulator::pause(emulator::BLOCK); }
unsigned __shfl_sync(unsigned, unsigned x, int lane) { return emulator::exchange(x)[lane]; }
unsigned __shfl_up_sync(unsigned, unsigned x, unsigned step) {
  unsigned lane = threadIdx.x % 32;
  return emulator::exchange(x)[lane < step ? lane : lane - step];
}
int __reduce_add_sync(unsigned, int x) {
  const unsigned* lanes = emulator::exchange(x);
  return std::accumulate(lanes, lanes + 32, 0u);
}
void atomicAdd(int* at, int x) { *at += x; }
int __popc(unsigned x) { return __builtin_popcount(x); }
unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}
