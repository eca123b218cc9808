// What push.cu asks of the GPU, for emulator.h. Ranks are processes.
#include <atomic>
#include <unistd.h>

void st_release_sys(unsigned* flag, unsigned count) { ((std::atomic<unsigned>*)flag)->store(count); }
unsigned ld_acquire_sys(const unsigned* flag) { return ((const std::atomic<unsigned>*)flag)->load(); }
void spin() { usleep(20); }
