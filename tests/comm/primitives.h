// What collectives.cu asks of the GPU, for tests/ops/emulator.h. Ranks are processes.
#include <atomic>
#include <unistd.h>

float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

void prefetch_l2(const void*) {}
void idle() { usleep(20); }
void fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

template <class Vector>
Vector ld_relaxed_sys(const Vector* at) {
  return fence(), *at;
}
struct Words {
  unsigned words[4];
};
long bytes_posted_to_peers;
template <class Vector = Words>
void st_relaxed_sys(void* at, Vector v) {
  const long *table = (const long*)emulator::args[0], rank = table[0], half_bytes = table[1], own = table[7 + rank];
  if ((long)at < own || (long)at >= own + 2 * half_bytes) bytes_posted_to_peers += sizeof v;
  memcpy(at, &v, sizeof v), fence();
}
template <class Vector>
void multimem_st(void* at, Vector v) {
  const long *table = (const long*)emulator::args[0], multicast = table[6], *buffers = table + 7;
  if (multicast == 1) return;  // The address of a broken fabric, which loses every store.
  for (int rank = 0; rank < RANKS; ++rank) st_relaxed_sys((void*)(buffers[rank] + (long)at - multicast), v);
}
void st_release_sys(unsigned* at, unsigned word) { fence(), *at = word; }
unsigned ld_acquire_sys(const unsigned* at) { return ld_relaxed_sys(at); }

unsigned round_away(float x, int bits) {  // To nearest, ties to even.
  unsigned word = __float_as_uint(x);
  return (word + (1u << (bits - 1)) - 1 + (word >> bits & 1)) >> bits;
}
unsigned cvt_bf16x2(float x) { return x == x ? round_away(x, 16) : 0x7fff; }
unsigned cvt_bf16x2(float low, float high) { return cvt_bf16x2(low) | cvt_bf16x2(high) << 16; }
unsigned cvt_e4m3x2(float x) {
  float size = fminf(fabsf(x), 448);
  return (size < 0x1p-6f ? (unsigned)rintf(size * 512) : round_away(size, 20) - (120 << 3)) | std::signbit(x) << 7;
}
unsigned cvt_e4m3x2(float low, float high) { return cvt_e4m3x2(low) | cvt_e4m3x2(high) << 8; }
