// The links of a simulated node, as a delay on the device. Any kernel that would wait for a peer can include this.
//
// The rule: 3 us for each hop of our own kernels, or 20 us for a call of NCCL, plus the bytes that the busiest rank
// receives or sends at 350 GB/s. Transfers that run at once share that rate.
//
// One thread of a kernel calls `link_hop`, or its parts, while the others do the transfer's local work.

#include "ptx.cu"

using Nanoseconds = unsigned long long;

constexpr Nanoseconds HOP_NS = 3000, CALL_NS = 20000;
constexpr unsigned long long BYTES_PER_NS = 350;
constexpr unsigned long long BURST_BYTES = 1 << 20;  // Transfers take turns on the link in bursts of this size.

struct Link {  // ops/link.py has the same fields.
  unsigned long long instant;  // If not 0, transfers are counted but take no time.
  Nanoseconds busy_until;
  unsigned long long hops, calls, bytes;
};

__device__ Nanoseconds link_later(Nanoseconds a, Nanoseconds b) { return a > b ? a : b; }

__device__ void link_wait_until(Nanoseconds deadline) {
  while (globaltimer() < deadline) {
  }
}

// Count a transfer that began at `began`, and give it its turns on the link. Returns when its last byte leaves, which
// may be one burst in the future.
__device__ Nanoseconds link_send(Link* link, Nanoseconds began, unsigned long long bytes) {
  atomicAdd(&link->bytes, bytes);
  Nanoseconds sent = began;
  while (bytes && !link->instant) {
    unsigned long long burst = bytes < BURST_BYTES ? bytes : BURST_BYTES;
    Nanoseconds length = (burst + BYTES_PER_NS - 1) / BYTES_PER_NS;
    atomicMax(&link->busy_until, sent);
    Nanoseconds start = atomicAdd(&link->busy_until, length);
    sent = start + length;
    bytes -= burst;
    if (bytes) link_wait_until(start);
  }
  return sent;
}

// Count a hop, and return once a byte that left at `sent` has arrived.
__device__ void link_arrive(Link* link, Nanoseconds sent) {
  atomicAdd(&link->hops, 1ull);
  if (!link->instant) link_wait_until(sent + HOP_NS);
}

// One whole hop that begins now. `link` is null on a real node.
__device__ void link_hop(Link* link, unsigned long long bytes) {
  if (link) link_arrive(link, link_send(link, globaltimer(), bytes));
}

// How a simulated peer's tokens differ from this rank's. States have some of their `signs` bits flipped. An id below
// `experts` becomes that of another expert nearby.
struct PeerContent {
  unsigned signs, experts;

  // `unit` is the `index`-th of its tensor, and is made of whole 32-bit words.
  template <class Unit>
  __device__ Unit as_sent_by(unsigned peer, Unit unit, unsigned index) const {
    if (!(signs | experts)) return unit;
    unsigned *words = (unsigned*)&unit, mixed = (index + 1) * peer * 0x9e3779b1u;
    mixed = (mixed ^ mixed >> 15) * 0x85ebca6bu;
#pragma unroll
    for (int i = 0; i < sizeof(Unit) / 4; ++i) words[i] ^= words[i] < experts ? peer : mixed << i & signs;
    return unit;
  }
};
