// Collectives over buffers that every rank of a group has mapped. A rank writes into its peers' buffers, and reads
// only its own. The host defines RANKS, WIDTH, CLUSTER, MAX_BLOCKS, THREADS and SHARED_BYTES.
//
// Every word of a buffer is EMPTY between calls, payloads of `swap` aside, because its reader empties it again. Calls
// take the buffer's two halves in turn. A rank can finish a call only once all others have begun it, so it is never
// more than one call ahead, and the half that it writes has been read and emptied. The turn is kept on the device,
// so graphs replay safely, in any order and with any sizes.

constexpr unsigned EMPTY = 0xffffffff;  // As two BF16s, a NaN that no conversion gives.
constexpr int VECTORS = WIDTH / 8, SLICE = (VECTORS + RANKS - 1) / RANKS, WARPS = THREADS / 32;

struct alignas(16) Vector {
  unsigned words[4];
};

struct Mesh {
  long long rank, half_bytes, slots_at, slot_bytes, sums_at;  // A half holds flags, a slot for each rank, and sums.
  int* turns;                                                 // [MAX_BLOCKS], all equal between calls.
  char* multicast;                                            // Null, or an address that stands for every buffer.
  char* buffers[RANKS];
};

struct Shared {
  char* peers[RANKS];  // From the next rank round to this one, so that ranks write to different peers first.
  int sums[2][WARPS];
};
static_assert(CLUSTER * WARPS <= 32 && sizeof(Shared) <= SHARED_BYTES);
extern __shared__ Shared shared[];

#ifdef __CUDACC__  // The tests' emulator has its own of these.
#define WORDS(as, v) as(v.words[0]), as(v.words[1]), as(v.words[2]), as(v.words[3])
__device__ void release() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ void wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ void idle() {}
__device__ Vector peek(const Vector* at) {
  Vector v;
  asm volatile("ld.relaxed.sys.global.v4.b32 {%0,%1,%2,%3}, [%4];" : WORDS("=r", v) : "l"(at) : "memory");
  return v;
}
__device__ void post(void* at, Vector v) {
  asm volatile("st.relaxed.sys.global.v4.b32 [%4], {%0,%1,%2,%3};" ::WORDS("r", v), "l"(at) : "memory");
}
__device__ void post_multicast(void* at, Vector v) {  // Has never run: it needs several GPUs on an NVSwitch.
  asm volatile("multimem.st.relaxed.sys.global.v4.bf16x2 [%4], {%0,%1,%2,%3};" ::WORDS("r", v), "l"(at) : "memory");
}
__device__ void raise_flag(unsigned* at) { asm volatile("st.release.sys.global.b32 [%0], 0;" ::"l"(at) : "memory"); }
__device__ unsigned read_flag(const unsigned* at) {
  unsigned flag;
  asm volatile("ld.acquire.sys.global.b32 %0, [%1];" : "=r"(flag) : "l"(at) : "memory");
  return flag;
}
__device__ unsigned to_bf16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
__device__ unsigned to_fp8(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
// It orders shared memory alone. A full fence would wait for the writes to other GPUs to be acknowledged.
__device__ void sync_cluster() {
  if (CLUSTER == 1) return __syncthreads();
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
__device__ int read_peer(const int* mine, int block) {
  return CLUSTER == 1 ? *mine : *(volatile int*)__cluster_map_shared_rank(mine, block);
}
#endif

// Call after a barrier that follows every thread's read of the turn. A block reads only its own entry.
__device__ void pass_turn(int* turns, int turn) {
  for (int i = blockIdx.x + threadIdx.x * gridDim.x; i < MAX_BLOCKS; i += THREADS * gridDim.x) turns[i] = !turn;
}

struct Floats {  // Eight channels.
  float x[8] = {};

  __device__ Floats& add(Vector v) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] += __uint_as_float(i % 2 ? v.words[i / 2] & 0xffff0000 : v.words[i / 2] << 16);
    return *this;
  }

  __device__ Vector rounded() const {
    return {{to_bf16(x[0], x[1]), to_bf16(x[2], x[3]), to_bf16(x[4], x[5]), to_bf16(x[6], x[7])}};
  }
};

__device__ Vector sum_terms(const Vector* first, int parts) {
  constexpr int AT_ONCE = 9;  // A token's experts, loaded side by side.
  Floats sum;
  for (int done = 0; done < parts; done += AT_ONCE) {
    Vector loaded[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (done + i < parts) loaded[i] = first[(done + i) * VECTORS];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) sum.add(loaded[i]);
  }
  return sum.rounded();
}

// Wait for COUNT vectors, and add them in order. The data is its own flag, so a hop takes one crossing of the link.
template <int COUNT>
__device__ Floats receive(const Vector* first, int stride) {
  Vector heard[COUNT];
  for (;; idle()) {
    bool missing = false;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) heard[i] = peek(first + i * stride);
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) missing |= heard[i / 4].words[i % 4] == EMPTY;
    if (!missing) break;
  }
  Floats sum;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sum.add(heard[i]);
  return sum;
}

__device__ void empty(Vector* first, int count, int stride) {
  for (int i = 0; i < count; ++i) post(first + i * stride, {{EMPTY, EMPTY, EMPTY, EMPTY}});
}

__device__ float sum_lanes(float x) {
  for (int step = 16; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

// Successive calls must alternate `side`, and a `sync_cluster` must follow the last, while its sums are still read.
__device__ float sum_cluster(float x, int side) {
  int lane = threadIdx.x % 32, *sums = shared->sums[side];
  x = sum_lanes(x);
  if (lane == 0) sums[threadIdx.x / 32] = __float_as_uint(x);
  sync_cluster();
  return sum_lanes(lane < CLUSTER * WARPS ? __uint_as_float(read_peer(sums + lane % WARPS, lane / WARPS)) : 0);
}

// Sixteen neighbouring threads hold the channels that share a scale.
__device__ void quantize(Floats value, bool live, unsigned long long* codes, float* scale_at) {
  float most = 1e-10f;
  for (float x : value.x) most = fmaxf(most, fabsf(x));
  for (int step = 8; step; step /= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, step));
  float scale = most / 448, inverse = 1 / scale;
  unsigned long long packed = 0;
#pragma unroll
  for (int i = 0; i < 8; i += 2) packed |= 1ull * to_fp8(value.x[i] * inverse, value.x[i + 1] * inverse) << 8 * i;
  if (live) *codes = packed;
  if (live && threadIdx.x % 16 == 0) *scale_at = scale;
}

// Sum a row's terms, then all ranks' sums in rank order; add the residual; norm; quantise. A cluster takes a row.
// In one shot, every rank hears every sum. In two, each adds up a slice of the row and tells the others, which takes
// a second hop but 2 / RANKS of the bytes. Both give the same bits. `residual` and `codes` may be null.
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS)
    add_norm(const Mesh* mesh, const Vector* terms, const Vector* residual, const Vector* weight, Vector* stream,
             Vector* values, unsigned long long* codes, float* scales, int rows, int parts, int eps_bits, int shots) {
  release();
  int column = blockIdx.x % CLUSTER * THREADS + threadIdx.x, rank = mesh->rank, owner = column / SLICE, side = 0;
  bool live = column < VECTORS, adds = live && (shots == 1 || owner == rank);
  Vector gain = live ? weight[column] : Vector{};
  char *own = mesh->buffers[rank], *owners = mesh->buffers[live ? owner : 0], *multicast = mesh->multicast;
  long long half_bytes = mesh->half_bytes, sums_at = mesh->sums_at;
  int* turns = mesh->turns;
  auto tell_all = [&](long long at, Vector v) {
    if (multicast) return post_multicast(multicast + at, v);
#pragma unroll
    for (int i = 0; i < RANKS; ++i) post(shared->peers[i] + at, v);
  };
  if (threadIdx.x < RANKS) shared->peers[threadIdx.x] = mesh->buffers[(rank + 1 + threadIdx.x) % RANKS];
  __syncthreads();
  wait();

  int turn = turns[blockIdx.x], stride = shots == 1 ? VECTORS : SLICE;
  for (int row = blockIdx.x / CLUSTER; row < rows; row += gridDim.x / CLUSTER, side ^= 1) {
    int at = row * VECTORS + column;
    Vector before = residual && adds ? residual[at] : Vector{}, after = {};
    Vector mine = live ? sum_terms(terms + 1ll * row * parts * VECTORS + column, parts) : Vector{};
    long long shares = turn * half_bytes + sums_at + 16ll * (row * RANKS * stride + column % stride);
    long long result = turn * half_bytes + sums_at + 16ll * (rows * RANKS * SLICE + at);
    if (live && shots == 1) tell_all(shares + 16 * rank * stride, mine);
    if (live && shots == 2) post(owners + shares + 16 * rank * stride, mine);
    if (adds) after = receive<RANKS>((Vector*)(own + shares), stride).add(before).rounded();
    if (adds && shots == 2) tell_all(result, after);
    if (live && shots == 2) after = receive<1>((Vector*)(own + result), 0).rounded();

    Floats value = Floats().add(after), gains = Floats().add(gain);
    float squares = 0;
    for (float x : value.x) squares += x * x;
    float scale = rsqrtf(sum_cluster(squares, side) / WIDTH + __uint_as_float(eps_bits));
#pragma unroll
    for (int i = 0; i < 8; ++i) value.x[i] = value.x[i] * scale * gains.x[i];
    Vector normed = value.rounded();
    if (live) stream[at] = after, values[at] = normed;
    if (codes) quantize(Floats().add(normed), live, codes + at, scales + column / 16 * rows + row);
    if (adds) empty((Vector*)(own + shares), RANKS, stride);
    if (live && shots == 2) empty((Vector*)(own + result), 1, 0);
  }
  pass_turn(turns, turn);
  sync_cluster();
}

// Copy this block's piece of `rows` rows of `width` bytes. Strides are in bytes.
template <class Unit>
__device__ void copy(char* to, int to_stride, const char* from, int from_stride, int rows, int width) {
  constexpr int AT_ONCE = 4;
  int units = width / sizeof(Unit), step = gridDim.x / RANKS * THREADS;
  for (int first = blockIdx.x / RANKS * THREADS + threadIdx.x; first < rows * units; first += AT_ONCE * step) {
    Unit loaded[AT_ONCE];
#pragma unroll
    for (int n = 0, i = first; n < AT_ONCE; ++n, i += step)
      if (i < rows * units) loaded[n] = ((const Unit*)(from + 1ll * (i / units) * from_stride))[i % units];
#pragma unroll
    for (int n = 0, i = first; n < AT_ONCE; ++n, i += step)
      if (i < rows * units) ((Unit*)(to + 1ll * (i / units) * to_stride))[i % units] = loaded[n];
  }
}

__device__ void copy_rows(char* to, int to_stride, const char* from, int from_stride, int rows, int width) {
  if (width % 16) copy<unsigned>(to, to_stride, from, from_stride, rows, width);
  else copy<Vector>(to, to_stride, from, from_stride, rows, width);
}

// For a and b, each [rows, RANKS, width]: out[:, r] becomes rank r's in[:, this rank]. A block trades one piece with
// one peer. Any bits may travel, so a flag follows them.
extern "C" __global__ void __launch_bounds__(THREADS)
    swap(const Mesh* mesh, int rows, const char* a, char* a_out, int a_width, int a_row_stride, int a_peer_stride,
         const char* b, char* b_out, int b_width, int b_row_stride, int b_peer_stride) {
  int rank = mesh->rank, peer = blockIdx.x % RANKS, b_at = (rows * a_width + 15) / 16 * 16;
  char *own = mesh->buffers[rank], *theirs = mesh->buffers[peer];
  long long half_bytes = mesh->half_bytes;
  long long sent = mesh->slots_at + rank * mesh->slot_bytes, heard = mesh->slots_at + peer * mesh->slot_bytes;
  int* turns = mesh->turns;
  wait();
  release();

  int turn = turns[blockIdx.x];
  own += turn * half_bytes, theirs += turn * half_bytes;
  copy_rows(theirs + sent, a_width, a + 1ll * peer * a_peer_stride, a_row_stride, rows, a_width);
  copy_rows(theirs + sent + b_at, b_width, b + 1ll * peer * b_peer_stride, b_row_stride, rows, b_width);
  __syncthreads();
  if (threadIdx.x == 0) {
    raise_flag((unsigned*)theirs + blockIdx.x - peer + rank);
    while (read_flag((unsigned*)own + blockIdx.x) == EMPTY) idle();
    ((unsigned*)own)[blockIdx.x] = EMPTY;
  }
  __syncthreads();
  copy_rows(a_out + 1ll * peer * a_width, RANKS * a_width, own + heard, a_width, rows, a_width);
  copy_rows(b_out + 1ll * peer * b_width, RANKS * b_width, own + heard + b_at, b_width, rows, b_width);
  pass_turn(turns, turn);
}
