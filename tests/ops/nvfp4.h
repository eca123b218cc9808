// What nvfp4.cu asks of the GPU, for emulator.h. Pairs are float16, as everywhere without a GPU.
#include <array>
#include <deque>
#include <vector>

#define __forceinline__
#define __ldcg *
#define __expf expf
#define __fdividef(a, b) (a) / (b)

// A copy lands only when it is awaited.
using Copies = std::vector<std::pair<void*, std::array<char, 16>>>;
Copies started[THREADS];
std::deque<Copies> committed[THREADS];

void copy(void* to, const void* from) { started[threadIdx.x].emplace_back(to, *(std::array<char, 16>*)from); }
void commit_copies() { committed[threadIdx.x].emplace_back().swap(started[threadIdx.x]); }
void await_copies() {
  for (auto& own = committed[threadIdx.x]; own.size() > STAGES - 2; own.pop_front())
    for (auto& [to, bytes] : own.front()) memcpy(to, &bytes, 16);
}

void announce(int* counter) { ++*counter; }
int announced(const int* counter) { return *counter; }

unsigned rounded(float low, float high) {
  _Float16 pair[] = {_Float16(low), _Float16(high)};
  return *(unsigned*)pair;
}

unsigned raised(unsigned short scales) { return scales; }

unsigned scaled(unsigned pair, unsigned scales, int which) {
  unsigned byte = scales >> 8 * which, bits[] = {pair << 16, pair & 0xffff0000, (byte & 128) << 24 | (byte & 127) << 20};
  float* values = (float*)bits;
  return rounded(values[0] * 0x1p239 * values[2], values[1] * 0x1p239 * values[2]);
}

void multiply(float (&total)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  static float left[2][16][16], right[2][8][16];  // Taken in turn, as one lane runs ahead of the others.
  static bool sides[THREADS];
  int side = sides[threadIdx.x] ^= 1, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
  unsigned b[] = {b0, b1};
  for (int i = 0; i < 8; ++i) left[side][g + i / 2 % 2 * 8][t + i / 4 * 8 + i % 2] = ((_Float16*)a)[i];
  for (int i = 0; i < 4; ++i) right[side][g][t + i / 2 * 8 + i % 2] = ((_Float16*)b)[i];
  emulator::pause(emulator::WARP);
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k) total[i] += left[side][g + i / 2 * 8][k] * right[side][t + i % 2][k];
}
