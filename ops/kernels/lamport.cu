// What the collectives share: buffers that every rank of a group has mapped. A rank writes into its peers' buffers, and
// reads only its own. The host defines RANKS, CLUSTER, MAX_BLOCKS, SIMULATED, THREADS and SHARED_BYTES.
//
// The data is its own flag, as in a Lamport-style all-reduce: a reader spins until no word is EMPTY, and then empties
// them again. So every word of a buffer is EMPTY between calls, payloads of `swap` aside.
//
// Calls take the buffer's two halves in turn. A rank can finish a call only once all others have begun it, so it is
// never more than one call ahead, and the half that it writes has been read and emptied. The turn is kept on the
// device, so graphs replay safely, in any order and with any sizes.
//
// With SIMULATED there is one rank. What it would write to peer r lands where peer r's answer belongs, and it waits for
// as long as link.cu says. It makes the same loads and stores, but a sum is its own share, so values keep their size.

#include "link.cu"

constexpr unsigned EMPTY = 0xffffffff;  // As two BF16s, a NaN that no conversion gives.
constexpr int WARPS = THREADS / 32;
constexpr int MAX_ROWS_AT_ONCE = 4;  // That a cluster norms together.

struct BufferTable {  // `PeerBuffers.attach` fills it.
  long long rank, half_bytes, slots_at, slot_bytes, sums_at;  // A half holds flags, a slot for each rank, and sums.
  int* turns;                                                 // [MAX_BLOCKS], all equal between calls.
  char* multicast;                                            // Null, or an address that stands for every buffer.
  char* buffers[RANKS];
  Link* link;  // Null unless SIMULATED.
};

struct Shared {
  char* peers[RANKS];  // From the next rank round to this one, so that ranks write to different peers first.
  int sums[2][MAX_ROWS_AT_ONCE][WARPS];
};
static_assert(CLUSTER * WARPS <= 32 && sizeof(Shared) <= SHARED_BYTES);
extern __shared__ Shared shared[];

#ifdef __CUDACC__  // The tests' emulator has its own of these.
__device__ void idle() {}
__device__ void sync_cluster() {
  if (CLUSTER == 1) return __syncthreads();
  barrier_cluster_relaxed();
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

  __device__ Floats& add(Vector v, float weight = 1) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      x[i] += weight * __uint_as_float(i % 2 ? v.words[i / 2] & 0xffff0000 : v.words[i / 2] << 16);
    return *this;
  }

  __device__ Floats& scale(float factor) {
    for (float& channel : x) channel *= factor;
    return *this;
  }

  __device__ Vector rounded() const {
    return {{cvt_bf16x2(x[0], x[1]), cvt_bf16x2(x[2], x[3]), cvt_bf16x2(x[4], x[5]), cvt_bf16x2(x[6], x[7])}};
  }
};

__device__ Vector sum_terms(const Vector* first, int parts, int part_stride) {
  constexpr int AT_ONCE = 9;  // A token's experts, loaded side by side.
  Floats sum;
  for (int done = 0; done < parts; done += AT_ONCE) {
    Vector loaded[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (done + i < parts) loaded[i] = first[(done + i) * part_stride];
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

__device__ bool missing(Vector v) {
  return (v.words[0] == EMPTY) | (v.words[1] == EMPTY) | (v.words[2] == EMPTY) | (v.words[3] == EMPTY);
}

// Wait for COUNT vectors. The data is its own flag, so a hop takes one crossing of the link.
template <int COUNT>
__device__ Received<COUNT> receive(const Vector* first, int stride) {
  for (Received<COUNT> received;; idle()) {
    bool any_missing = false;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) received.from[i] = ld_relaxed_sys(first + i * stride);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) any_missing |= missing(received.from[i]);
    if (!any_missing) return received;
  }
}

__device__ Nanoseconds start_hop() { return SIMULATED ? globaltimer() : 0; }

// Every block calls this once it has sent its part of a hop's `bytes`. The first does the counting for all.
__device__ void simulate_hop(const BufferTable* table, Nanoseconds began, long long bytes) {
  if (!SIMULATED) return;
  __syncthreads();
  if (threadIdx.x == 0) {
    Link* link = table->link;
    Nanoseconds posted = globaltimer();
    if (blockIdx.x == 0) link_arrive(link, link_later(posted, link_send(link, began, bytes)));
    else if (!link->instant) link_wait_until(link_later(posted, began + bytes / BYTES_PER_NS) + HOP_NS);
  }
  __syncthreads();
}

__device__ void empty(Vector* first, int count, int stride) {
  for (int i = 0; i < count; ++i) st_relaxed_sys(first + i * stride, {{EMPTY, EMPTY, EMPTY, EMPTY}});
}

// Sixteen neighbouring threads hold the channels that share a scale.
__device__ void quantize(Floats value, bool live, unsigned long long* codes, float* scale_at) {
  float most = 1e-10f;
  for (float x : value.x) most = fmaxf(most, fabsf(x));
  for (int step = 8; step; step /= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, step));
  float scale = most / 448, inverse = 1 / scale;
  unsigned long long packed = 0;
#pragma unroll
  for (int i = 0; i < 8; i += 2) packed |= 1ull * cvt_e4m3x2(value.x[i] * inverse, value.x[i + 1] * inverse) << 8 * i;
  if (live) *codes = packed;
  if (live && threadIdx.x % 16 == 0) *scale_at = scale;
}

// The buffers, seen from one rank. Places are offsets in bytes, the same in every buffer.
struct LamportBuffers {
  char *own, *multicast;
  int rank;

  // Every thread of the block makes one, before it waits. No load depends on another, since a late start exposes them.
  __device__ explicit LamportBuffers(const BufferTable* table) : multicast(table->multicast), rank(table->rank) {
    if (threadIdx.x < RANKS) shared->peers[place_of(threadIdx.x)] = table->buffers[threadIdx.x];
    __syncthreads();
    own = shared->peers[RANKS - 1];
  }

  __device__ int place_of(int peer) const { return (peer + RANKS - 1 - rank) % RANKS; }  // In `shared->peers`.

  // `place` is the first of RANKS places, `stride` vectors apart, of which each sender has its own.
  __device__ void send(char* peer_buffer, int peer, long long place, int stride, Vector v) const {
    st_relaxed_sys((SIMULATED ? own : peer_buffer) + place + 16 * stride * (SIMULATED ? peer : rank), v);
  }

  __device__ void send_to_all(long long place, int stride, Vector v) const {
    if (multicast) return multimem_st(multicast + place + 16 * stride * rank, v);
#pragma unroll
    for (int i = 0; i < RANKS; ++i) send(shared->peers[i], i, place, stride, v);
  }

  __device__ Vector* at(long long place) const { return (Vector*)(own + place); }
};
