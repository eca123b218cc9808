// Collectives over buffers that every rank of a group has mapped. A rank writes into its peers' buffers, and reads
// only its own. The host defines RANKS, WIDTH, CLUSTER, MAX_BLOCKS, SIMULATED, THREADS and SHARED_BYTES.
//
// Every word of a buffer is EMPTY between calls, payloads of `swap` aside, because its reader empties it again. Calls
// take the buffer's two halves in turn. A rank can finish a call only once all others have begun it, so it is never
// more than one call ahead, and the half that it writes has been read and emptied. The turn is kept on the device,
// so graphs replay safely, in any order and with any sizes.
//
// With SIMULATED there is one rank. What it would write to peer r lands where peer r's answer belongs, and it waits for
// as long as link.cu says. It makes the same loads and stores, but a sum is its own share, so values keep their size.

#include "link.cu"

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
  Link* link;  // Null unless SIMULATED.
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

template <int COUNT>
struct Received {
  Vector from[COUNT];

  __device__ Floats sum() const {  // In rank order.
    Floats sum;
#pragma unroll
    for (int i = 0; i < (SIMULATED ? 1 : COUNT); ++i) sum.add(from[i]);
    return sum;
  }
};

// Wait for COUNT vectors. The data is its own flag, so a hop takes one crossing of the link.
template <int COUNT>
__device__ Received<COUNT> receive(const Vector* first, int stride) {
  for (Received<COUNT> received;; idle()) {
    bool missing = false;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) received.from[i] = peek(first + i * stride);
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) missing |= received.from[i / 4].words[i % 4] == EMPTY;
    if (!missing) return received;
  }
}

__device__ Nanoseconds start_hop() { return SIMULATED ? link_now() : 0; }

// Every block calls this once it has sent its part of a hop's `bytes`. The first does the counting for all.
__device__ void simulate_hop(const Mesh* mesh, Nanoseconds began, long long bytes) {
  if (!SIMULATED) return;
  __syncthreads();
  if (threadIdx.x == 0) {
    Link* link = mesh->link;
    Nanoseconds posted = link_now();
    if (blockIdx.x == 0) link_arrive(link, link_later(posted, link_send(link, began, bytes)));
    else if (!link->instant) link_wait_until(link_later(posted, began + bytes / BYTES_PER_NS) + HOP_NS);
  }
  __syncthreads();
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

// This call's half of the buffers, seen from one rank. Places are offsets in bytes, the same in every buffer.
struct Mailboxes {
  char *own, *multicast;
  int rank;

  // `place` is the first of RANKS boxes, `stride` vectors apart, of which each sender has its own.
  __device__ void send(char* peer_buffer, int peer, long long place, int stride, Vector v) const {
    post((SIMULATED ? own : peer_buffer) + place + 16 * stride * (SIMULATED ? peer : rank), v);
  }

  __device__ void send_to_all(long long place, int stride, Vector v) const {
    if (multicast) return post_multicast(multicast + place + 16 * stride * rank, v);
#pragma unroll
    for (int i = 0; i < RANKS; ++i) send(shared->peers[i], i, place, stride, v);
  }

  __device__ Vector* at(long long place) const { return (Vector*)(own + place); }
};

// Sum a row's terms, then all ranks' sums in rank order; add the residual; norm; quantise. A cluster takes some rows,
// and sends them all before it waits for any. In one shot, every rank hears every sum. In two, each adds up a slice of
// the row and tells the others, which takes a second hop but 2 / RANKS of the bytes. Both give the same bits.
// `residual` and `codes` may be null.
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS)
    add_norm(const Mesh* mesh, const Vector* terms, const Vector* residual, const Vector* weight, Vector* stream,
             Vector* values, unsigned long long* codes, float* scales, int rows, int parts, int eps_bits, int shots) {
  release();
  const int column = blockIdx.x % CLUSTER * THREADS + threadIdx.x, rank = mesh->rank;
  const int first_row = blockIdx.x / CLUSTER, row_step = gridDim.x / CLUSTER;
  const bool live = column < VECTORS;
  const int owner = live ? column / SLICE : 0;
  const Vector gain = live ? weight[column] : Vector{};
  const Mailboxes boxes = {mesh->buffers[rank], mesh->multicast, rank};
  char* const owners_buffer = mesh->buffers[owner];
  const long long half_bytes = mesh->half_bytes, sums_at = mesh->sums_at;
  int* const turns = mesh->turns;
  if (threadIdx.x < RANKS) shared->peers[threadIdx.x] = mesh->buffers[(rank + 1 + threadIdx.x) % RANKS];
  __syncthreads();
  wait();

  const int turn = turns[blockIdx.x], stride = shots == 1 ? VECTORS : SLICE;
  const long long half = turn * half_bytes + sums_at, hop_bytes = 16ll * rows * (RANKS - 1) * stride;
  auto shares = [&](int row, int offset) { return half + 16ll * (row * RANKS * stride + offset); };
  auto result = [&](int row, int offset) { return half + 16ll * (rows * RANKS * SLICE + row * VECTORS + offset); };
  const bool adds_residual_last = residual && live && (shots == 1 || SIMULATED);
  Vector before = adds_residual_last ? residual[first_row * VECTORS + column] : Vector{};

  Nanoseconds began = 0;
  for (int row = first_row; row < rows && live; row += row_step) {
    Vector mine = sum_terms(terms + 1ll * row * parts * VECTORS + column, parts);
    if (shots == 1) boxes.send_to_all(shares(row, column), stride, mine);
    else boxes.send(owners_buffer, owner, shares(row, column % SLICE), stride, mine);
    if (row == first_row) began = start_hop();
  }
  if (shots == 2) sync_cluster();
  simulate_hop(mesh, began, hop_bytes);

  if (shots == 2) {  // The cluster's threads share out this rank's slice of all its rows.
    for (int i = column; first_row + i / SLICE * row_step < rows; i += CLUSTER * THREADS) {
      int row = first_row + i / SLICE * row_step, offset = i % SLICE;
      if (rank * SLICE + offset >= VECTORS) continue;
      Vector earlier = residual && !SIMULATED ? residual[row * VECTORS + rank * SLICE + offset] : Vector{};
      Received<RANKS> received = receive<RANKS>(boxes.at(shares(row, offset)), SLICE);
      if (SIMULATED) {
#pragma unroll
        for (int peer = 0; peer < RANKS; ++peer) boxes.send(0, peer, result(row, offset), SLICE, received.from[peer]);
      } else {
        boxes.send_to_all(result(row, offset), SLICE, received.sum().add(earlier).rounded());
      }
      if (i == column) began = start_hop();
      empty(boxes.at(shares(row, offset)), RANKS, SLICE);
    }
    if (first_row + column / SLICE * row_step >= rows) began = start_hop();
    sync_cluster();
    simulate_hop(mesh, began, hop_bytes);
  }

  for (int row = first_row, side = 0; row < rows; row += row_step, side ^= 1) {
    int at = row * VECTORS + column;
    Vector after = {};
    if (live && shots == 1) after = receive<RANKS>(boxes.at(shares(row, column)), stride).sum().add(before).rounded();
    if (live && shots == 2) after = receive<1>(boxes.at(result(row, column)), 0).sum().add(before).rounded();
    if (adds_residual_last && row + row_step < rows) before = residual[at + row_step * VECTORS];

    Floats value = Floats().add(after), gains = Floats().add(gain);
    float squares = 0;
    for (float x : value.x) squares += x * x;
    float scale = rsqrtf(sum_cluster(squares, side) / WIDTH + __uint_as_float(eps_bits));
#pragma unroll
    for (int i = 0; i < 8; ++i) value.x[i] = value.x[i] * scale * gains.x[i];
    Vector normed = value.rounded();
    if (live) stream[at] = after, values[at] = normed;
    if (codes) quantize(Floats().add(normed), live, codes + at, scales + column / 16 * rows + row);
    if (live && shots == 1) empty(boxes.at(shares(row, column)), RANKS, stride);
    if (live && shots == 2) empty(boxes.at(result(row, column)), 1, 0);
  }
  pass_turn(turns, turn);
  sync_cluster();
}

// One tensor of a swap: `rows` rows of `width` bytes for each peer. Strides are in bytes.
struct Part {
  const char* in;
  char* out;
  int width, row_stride, peer_stride;
  PeerContent content;
};

// Copy this block's piece of `rows` rows of `width` bytes.
template <class Unit>
__device__ void copy(char* to, int to_stride, const char* from, int from_stride, int rows, int width,
                     PeerContent content) {
  constexpr int AT_ONCE = 4;
  int units = width / sizeof(Unit), step = gridDim.x / RANKS * THREADS;
  for (int first = blockIdx.x / RANKS * THREADS + threadIdx.x; first < rows * units; first += AT_ONCE * step) {
    Unit loaded[AT_ONCE];
#pragma unroll
    for (int n = 0, i = first; n < AT_ONCE; ++n, i += step)
      if (i < rows * units) loaded[n] = ((const Unit*)(from + 1ll * (i / units) * from_stride))[i % units];
#pragma unroll
    for (int n = 0, i = first; n < AT_ONCE; ++n, i += step) {
      if (i >= rows * units) break;
      if (SIMULATED) loaded[n] = content.as_sent_by(blockIdx.x % RANKS, loaded[n], i);
      ((Unit*)(to + 1ll * (i / units) * to_stride))[i % units] = loaded[n];
    }
  }
}

__device__ void copy_rows(char* to, int to_stride, const char* from, int from_stride, int rows, int width,
                          PeerContent content = {}) {
  if (width % 16) copy<unsigned>(to, to_stride, from, from_stride, rows, width, content);
  else copy<Vector>(to, to_stride, from, from_stride, rows, width, content);
}

// For a and b, each [rows, RANKS, width]: out[:, r] becomes rank r's in[:, this rank]. A block trades one piece with
// one peer. Any bits may travel, so a flag follows them.
extern "C" __global__ void __launch_bounds__(THREADS)
    swap(const Mesh* mesh, int rows, const char* a_in, char* a_out, int a_width, int a_row_stride, int a_peer_stride,
         unsigned a_signs, unsigned a_experts, const char* b_in, char* b_out, int b_width, int b_row_stride,
         int b_peer_stride, unsigned b_signs, unsigned b_experts) {
  const Part a = {a_in, a_out, a_width, a_row_stride, a_peer_stride, {a_signs, a_experts}};
  const Part b = {b_in, b_out, b_width, b_row_stride, b_peer_stride, {b_signs, b_experts}};
  const int rank = mesh->rank, peer = blockIdx.x % RANKS, sender = SIMULATED ? peer : rank;
  const int b_at = (rows * a.width + 15) / 16 * 16;
  char *own = mesh->buffers[rank], *theirs = mesh->buffers[peer];
  const long long half_bytes = mesh->half_bytes;
  const long long sent = mesh->slots_at + sender * mesh->slot_bytes, heard = mesh->slots_at + peer * mesh->slot_bytes;
  int* const turns = mesh->turns;
  wait();
  release();

  const int turn = turns[blockIdx.x];
  own += turn * half_bytes;
  theirs += turn * half_bytes;
  const Nanoseconds began = start_hop();
  copy_rows(theirs + sent, a.width, a.in + 1ll * peer * a.peer_stride, a.row_stride, rows, a.width, a.content);
  copy_rows(theirs + sent + b_at, b.width, b.in + 1ll * peer * b.peer_stride, b.row_stride, rows, b.width, b.content);
  __syncthreads();
  if (threadIdx.x == 0) raise_flag((unsigned*)theirs + blockIdx.x - peer + sender);
  simulate_hop(mesh, began, 1ll * rows * (RANKS - 1) * (a.width + b.width));
  if (threadIdx.x == 0) {
    while (read_flag((unsigned*)own + blockIdx.x) == EMPTY) idle();
    ((unsigned*)own)[blockIdx.x] = EMPTY;
  }
  __syncthreads();
  copy_rows(a.out + 1ll * peer * a.width, RANKS * a.width, own + heard, a.width, rows, a.width);
  copy_rows(b.out + 1ll * peer * b.width, RANKS * b.width, own + heard + b_at, b.width, rows, b.width);
  pass_turn(turns, turn);
}
