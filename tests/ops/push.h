// What push.cu asks of the GPU, for emulator.h. Ranks are processes.
#include <atomic>
#include <unistd.h>

void st_release_sys(unsigned* flag, unsigned count) { ((std::atomic<unsigned>*)flag)->store(count); }
unsigned ld_acquire_sys(const unsigned* flag) { return ((const std::atomic<unsigned>*)flag)->load(); }
void idle() { usleep(20); }

// Unlike the pairs of ptx.h, these are BF16 here too.
float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
unsigned cvt_rn_bf16x2(float low, float high) {
  auto nearest = [](float x) {
    unsigned word = __builtin_bit_cast(unsigned, x);
    return (word + 0x7fff + (word >> 16 & 1)) >> 16;
  };
  return nearest(low) | nearest(high) << 16;
}
