// Large exchanges, in which a rank writes straight to the place where its peers' next kernels will read. Nothing is
// staged, so an exchange is one launch and one crossing of the link. The host defines RANKS, PAGE and THREADS.
//
// Every rank has a workspace that the others have mapped. It begins with flags, which only ever count up: a block
// tells the matching block of a peer how many times it has signalled. The counts live on the device, so graphs replay
// in any order.
//
// The last warp of a block signals and waits, and the others copy. Before it waits, it reads only its
// parameters.

#include "link.cu"
#include "ptx.cu"

#ifdef __CUDACC__
#define PARAMETERS(Type) const __grid_constant__ Type
#else
#define PARAMETERS(Type) const Type&
#endif

constexpr int MAX_TRANSFERS = 10, MAX_COPIES = 6;
constexpr int COPYING_WARPS = THREADS / 32 - 1;
constexpr int UNITS_PER_LANE = 4;  // Loads in flight for each thread.
constexpr int PARTS_AT_ONCE = 9;  // A token's experts, loaded side by side.
constexpr int TASK_UNITS = 32 * UNITS_PER_LANE;  // What a warp copies at a time. A unit is 16 bytes, or else 4.

struct Peers {
  char* const* workspaces;  // [RANKS]
  unsigned* signals;        // [blocks], how many times each of this rank's blocks has signalled
  Link* link;               // Null unless the peers are simulated. Their workspaces are then this rank's own.
  long long rank;
};

#ifdef __CUDACC__
__device__ unsigned cvt_rn_bf16x2(float low, float high) { return cvt_bf16x2(low, high); }
__device__ void idle() {}
#endif

// The rank that `peer` takes a message to be from. A simulated peer answers with what it was sent.
__device__ int sender(const Peers& peers, int peer) { return peers.link ? peer : peers.rank; }

// Flags stand in rows, with one for each rank.
__device__ unsigned* flag(const Peers& peers, int owner, int row, int column) {
  return (unsigned*)peers.workspaces[owner] + row * RANKS + column;
}

__device__ void await(const unsigned* flag, unsigned count) {
  while (int(ld_acquire_sys(flag) - count) < 0) idle();  // The counts may wrap around.
}

// ---- Strided tensors ----

struct Strides {  // In bytes.
  long long rank, outer, inner;
};

struct Transfer {  // Both ends are [RANKS, outer, inner, width].
  const char* source;
  long long target;  // From the start of a workspace.
  Strides source_strides, target_strides;
  int inner, width_units, units, unit_bytes;  // `units` are those for one peer.
  int tasks_end;                              // Counted through all transfers.
  int local;                                  // It stays on this rank.
  PeerContent content;
  int parts, part_stride;  // With more than one part, a source's rows are sums of BF16 terms, so many bytes apart.
};

struct Exchange {
  Peers peers;
  long long link_bytes, count;
  Transfer transfers[MAX_TRANSFERS];
};

struct Place {  // In bytes, from one rank's start.
  long long source, target;
};

__device__ Place locate(const Transfer& transfer, unsigned unit, unsigned unit_bytes) {
  unsigned row = unit / transfer.width_units, column = unit % transfer.width_units * unit_bytes;
  unsigned outer = row / transfer.inner, inner = row % transfer.inner;
  const Strides &from = transfer.source_strides, &to = transfer.target_strides;
  return {outer * from.outer + inner * from.inner + column, outer * to.outer + inner * to.inner + column};
}

template <class Unit>
__device__ void push_task(const Transfer& transfer, const char* source, char* target, int task, int simulated_peer) {
  Unit loaded[UNITS_PER_LANE];
  long long places[UNITS_PER_LANE];
  unsigned first = task * TASK_UNITS + threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < UNITS_PER_LANE; ++i) {
    unsigned unit = first + 32 * i;
    Place place = locate(transfer, unit, sizeof(Unit));
    places[i] = place.target;
    if (unit < transfer.units) loaded[i] = *(const Unit*)(source + place.source);
  }
#pragma unroll
  for (int i = 0; i < UNITS_PER_LANE; ++i) {
    if (first + 32 * i >= transfer.units) break;
    if (simulated_peer) loaded[i] = transfer.content.as_sent_by(simulated_peer, loaded[i], first + 32 * i);
    *(Unit*)(target + places[i]) = loaded[i];
  }
}

// A task of a transfer that has parts. Each thread sums one unit, so the sums are made at the pace of the link.
__device__ void push_sum(const Transfer& transfer, const char* source, char* target, int task) {
  unsigned unit = task * 32 + threadIdx.x % 32;
  if (unit >= transfer.units) return;
  Place place = locate(transfer, unit, sizeof(Vector));
  float sums[8] = {};
  for (int done = 0; done < transfer.parts; done += PARTS_AT_ONCE) {
    Vector terms[PARTS_AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < PARTS_AT_ONCE; ++i)
      if (done + i < transfer.parts)
        terms[i] = *(const Vector*)(source + place.source + (done + i) * transfer.part_stride);
#pragma unroll
    for (int i = 0; i < 8 * PARTS_AT_ONCE; ++i) {
      unsigned pair = terms[i / 8].words[i % 8 / 2];
      sums[i % 8] += __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    }
  }
  Vector sum;
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.words[i] = cvt_rn_bf16x2(sums[2 * i], sums[2 * i + 1]);
  *(Vector*)(target + place.target) = sum;
}

// Each transfer's source[r] becomes rank r's target[this rank]. A block serves one peer. The caller must know that
// the peers have finished reading their targets: see comm/split.py.
extern "C" __global__ void __launch_bounds__(THREADS) push(PARAMETERS(Exchange) exchange) {
  const Peers& peers = exchange.peers;
  int peer = blockIdx.x % RANKS, row = blockIdx.x / RANKS, warp = threadIdx.x / 32;
  bool signals = threadIdx.x == 32 * COPYING_WARPS;
  char* workspace = peers.workspaces[peer];
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  unsigned count = signals ? ++peers.signals[blockIdx.x] : 0;
  if (signals && blockIdx.x == 0) link_hop(peers.link, exchange.link_bytes);
  int tasks = warp < COPYING_WARPS ? exchange.transfers[exchange.count - 1].tasks_end : 0;
  int number = 0, tasks_before = 0;
  for (int task = row * COPYING_WARPS + warp; task < tasks; task += gridDim.x / RANKS * COPYING_WARPS) {
    while (task >= exchange.transfers[number].tasks_end) tasks_before = exchange.transfers[number++].tasks_end;
    const Transfer& transfer = exchange.transfers[number];
    if (transfer.local && peer != peers.rank) continue;
    const char* source = transfer.source + peer * transfer.source_strides.rank;
    char* target = workspace + transfer.target + sender(peers, peer) * transfer.target_strides.rank;
    int simulated_peer = peers.link ? peer ^ peers.rank : 0;
    if (transfer.parts > 1) push_sum(transfer, source, target, task - tasks_before);
    else if (transfer.unit_bytes == 16)
      push_task<Vector>(transfer, source, target, task - tasks_before, simulated_peer);
    else push_task<unsigned>(transfer, source, target, task - tasks_before, simulated_peer);
  }
  __syncthreads();
  if (signals) {
    st_release_sys(flag(peers, peer, row, sender(peers, peer)), count);
    await(flag(peers, peers.rank, row, peer), count);
  }
}

// ---- Pages of keys ----

struct Chunk {  // See `Chunks` in ops/gather.py.
  int slot, cached_blocks, blocks, first_block;
};

struct PageCopy {
  const char* pages;     // This rank's cache.
  long long target;      // From the start of a workspace.
  int first_block, end_block;  // Among the blocks of all chunks, those that the target holds.
  int key_bytes, unit_bytes;
  int tasks_end;  // For one page, counted through all copies.
  int unused;
};

struct Gather {
  Peers peers;
  const Chunk* chunks;  // The first with no blocks ends them.
  const int* page_table;
  int max_chunks, table_width;
  int cached, fresh;  // Which of each chunk's blocks to send.
  long long count;
  PageCopy copies[MAX_COPIES];
};

struct Span {
  int begin, end;
};

__device__ Span blocks_to_send(const Gather& gather, Chunk chunk) {
  int begin = chunk.first_block + (gather.cached ? 0 : chunk.cached_blocks);
  int end = chunk.first_block + (gather.fresh ? chunk.blocks : chunk.cached_blocks);
  return {begin, end};
}

// The bytes that this rank sends to one peer.
__device__ long long count_bytes(const Gather& gather) {
  long long bytes = 0;
  for (int number = 0; number < gather.max_chunks && gather.chunks[number].blocks; ++number) {
    Span span = blocks_to_send(gather, gather.chunks[number]);
    for (int i = 0; i < gather.count; ++i) {
      const PageCopy& copy = gather.copies[i];
      int blocks = min(span.end, copy.end_block) - max(span.begin, copy.first_block);
      bytes += 1ll * max(blocks, 0) * PAGE * copy.key_bytes;
    }
  }
  return bytes;
}

// Write part of a page to every rank. There a block's keys stand in the order of their positions, so this rank's are
// every RANKS-th.
template <class Unit>
__device__ void gather_task(const Peers& peers, char* const* workspaces, const PageCopy& copy, int page, int block,
                            int task) {
  unsigned key_units = copy.key_bytes / sizeof(Unit), first = task * TASK_UNITS + threadIdx.x % 32;
  const Unit* source = (const Unit*)(copy.pages + 1ll * page * PAGE * copy.key_bytes);
  Unit loaded[UNITS_PER_LANE];
#pragma unroll
  for (int i = 0; i < UNITS_PER_LANE; ++i)
    if (first + 32 * i < PAGE * key_units) loaded[i] = source[first + 32 * i];
  long long target = copy.target + 1ll * (block - copy.first_block) * PAGE * RANKS * copy.key_bytes;
#pragma unroll
  for (int i = 0; i < UNITS_PER_LANE; ++i) {
    unsigned unit = first + 32 * i;
    if (unit >= PAGE * key_units) break;
    unsigned place = unit / key_units * RANKS * key_units + unit % key_units;
#pragma unroll
    for (int step = 1; step <= RANKS; ++step) {
      int peer = (peers.rank + step) % RANKS;  // Ranks begin with different peers.
      ((Unit*)(workspaces[peer] + target))[place + sender(peers, peer) * key_units] = loaded[i];
    }
  }
}

struct Shared {
  char* workspaces[RANKS];
  long long bytes;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ Shared shared[];

// Returns once the matching block of every rank has called it, and has made its writes visible. Between simulated
// peers the hop is the first block's to time, and the others wait for it, since they would stay on the card.
__device__ void meet_all(const Peers& peers, unsigned count, long long bytes) {
  int peer = threadIdx.x - 32 * COPYING_WARPS;  // A lane of the last warp serves each.
  if (peers.link && peer == 0) {
    unsigned* hop_ended = flag(peers, peers.rank, gridDim.x, 0);
    if (blockIdx.x == 0) {
      link_hop(peers.link, bytes);
      st_release_sys(hop_ended, count);
    }
    await(hop_ended, count);
  }
  __syncthreads();
  bool signals = peer >= 0 && peer < RANKS;
  if (signals) st_release_sys(flag(peers, peer, blockIdx.x, sender(peers, peer)), count);
  __syncwarp();
  if (signals) await(flag(peers, peers.rank, blockIdx.x, peer), count);
  __syncthreads();
}

// Give every rank all ranks' keys of the chunks' blocks. Sending cached blocks first waits until every rank has
// finished with its workspace. Fresh blocks alone must follow such a call, and need not wait again.
extern "C" __global__ void __launch_bounds__(THREADS) gather_pages(PARAMETERS(Gather) gather) {
  const Peers& peers = gather.peers;
  if (threadIdx.x < RANKS) shared->workspaces[threadIdx.x] = peers.workspaces[threadIdx.x];
  griddepcontrol_wait();

  unsigned count = peers.signals[blockIdx.x];
  if (threadIdx.x == 0) shared->bytes = count_bytes(gather);
  __syncthreads();
  long long bytes = shared->bytes;
  if (!bytes && gather.cached && gather.fresh) return;  // A piece past the last key, which all ranks skip.
  if (gather.cached) meet_all(peers, ++count, 0);

  int page_tasks = gather.copies[gather.count - 1].tasks_end, warp = threadIdx.x / 32;
  for (int number = 0; warp < COPYING_WARPS && number < gather.max_chunks; ++number) {
    Chunk chunk = gather.chunks[number];
    if (!chunk.blocks) break;
    Span span = blocks_to_send(gather, chunk);
    int tasks = (span.end - span.begin) * page_tasks;
    for (int task = blockIdx.x * COPYING_WARPS + warp; task < tasks; task += gridDim.x * COPYING_WARPS) {
      int block = span.begin + task / page_tasks, part = task % page_tasks, i = 0;
      while (part >= gather.copies[i].tasks_end) ++i;
      const PageCopy& copy = gather.copies[i];
      if (block < copy.first_block || block >= copy.end_block) continue;
      int page = gather.page_table[chunk.slot * gather.table_width + block - chunk.first_block];
      part -= i ? gather.copies[i - 1].tasks_end : 0;
      if (copy.unit_bytes == 16) gather_task<Vector>(peers, shared->workspaces, copy, page, block, part);
      else gather_task<unsigned>(peers, shared->workspaces, copy, page, block, part);
    }
  }
  meet_all(peers, ++count, bytes * (RANKS - 1));
  if (threadIdx.x == 0) peers.signals[blockIdx.x] = count;
}
