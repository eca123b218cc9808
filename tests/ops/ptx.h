// The rest of ptx.cu, for emulator.h.
float exponential(float x) { return expf(x); }
float sigmoid(float x) { return 1 / (1 + expf(-x)); }
float rcp_approx(float x) { return 1 / x; }

// All of a block's warps must come to these.
template <int BARRIER, int COUNT>
void bar_sync() {
  static_assert(COUNT == THREADS);
  __syncthreads();
}
template <int BARRIER, int COUNT>
void bar_arrive() { bar_sync<BARRIER, COUNT>(); }

void barrier_cluster_relaxed() { sync_cluster(); }
void barrier_cluster_arrive_relaxed() {}
void barrier_cluster_wait() { sync_cluster(); }
template <class T>
T ld_shared_cluster(const T* mine, int rank) {
  T value;
  for (int i = 0; i < sizeof value / 4; ++i) ((int*)&value)[i] = read_peer((const int*)mine + i, rank);
  return value;
}

// A copy lands only when it is awaited.
struct Copies {
  struct {
    void* to;
    char bytes[16];
    unsigned group;
  } ring[256];
  unsigned char started, landed;
  unsigned groups;
} copies[THREADS];

void cp_async_cg(void* to, const void* from) {
  Copies& own = copies[threadIdx.x];
  auto& entry = own.ring[own.started++] = {to, {}, own.groups};
  memcpy(entry.bytes, from, 16);
}
void cp_async_commit_group() { ++copies[threadIdx.x].groups; }
template <int LEFT>
void cp_async_wait_group() {
  Copies& own = copies[threadIdx.x];
  for (; own.landed != own.started && own.ring[own.landed].group + LEFT < own.groups; ++own.landed)
    memcpy(own.ring[own.landed].to, own.ring[own.landed].bytes, 16);
}

void cp_async_bulk_prefetch_l2(const void*, int) {}
void prefetch_l2(const void*) {}

unsigned shared_address(const void* at) { return (const char*)at - shared_memory; }

void ldmatrix_x4(unsigned* x, unsigned at) {
  const unsigned* rows = emulator::exchange(at);
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) x[i] = ((unsigned*)(shared_memory + rows[8 * i + g]))[t];
}
void ldmatrix_x4_trans(unsigned* x, unsigned at) {
  const unsigned* rows = emulator::exchange(at);
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto element = [&](int row) -> unsigned { return ((unsigned short*)(shared_memory + rows[row]))[g]; };
  for (int i = 0; i < 4; ++i) x[i] = element(8 * i + 2 * t) | element(8 * i + 2 * t + 1) << 16;
}

// Pairs are float16, as everywhere without a GPU.
unsigned cvt_bf16x2(float low, float high) {
  _Float16 pair[] = {_Float16(low), _Float16(high)};
  return *(unsigned*)pair;
}

float unpack_bf16(unsigned pair, int which) { return ((_Float16*)&pair)[which]; }

unsigned cvt_e4m3x2(float low, float high) {
  auto code = [](float x) {
    int exponent = max(ilogbf(x), -6);
    return std::signbit(x) << 7 | min((exponent + 6) * 8 + int(nearbyintf(ldexpf(fabsf(x), 3 - exponent))), 126);
  };
  return code(low) | code(high) << 8;
}

// `widen` gives the value of an operand's 16 bits.
void mma_with(float (*widen)(unsigned short), float (&total)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  static float left[2][16][16], right[2][8][16];  // Taken in turn, as one lane runs ahead of the others.
  static bool sides[THREADS];
  int side = sides[threadIdx.x] ^= 1, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
  unsigned b[] = {b0, b1};
  for (int i = 0; i < 8; ++i) left[side][g + i / 2 % 2 * 8][t + i / 4 * 8 + i % 2] = widen(((unsigned short*)a)[i]);
  for (int i = 0; i < 4; ++i) right[side][g][t + i / 2 * 8 + i % 2] = widen(((unsigned short*)b)[i]);
  emulator::pause(emulator::WARP);
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k) total[i] += left[side][g + i / 2 * 8][k] * right[side][t + i % 2][k];
}
void mma_m16n8k16(float (&total)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma_with([](unsigned short bits) { return unpack_bf16(bits, 0); }, total, a, b0, b1);
}
