// What stands in for NCCL on a simulated node: a local copy, which lasts as long as link.cu says a call does.
//
// Before it waits, it reads whether the link is instant, which only the host sets.

#include "link.cu"

// `out` becomes `copies` copies of `units` units, each as another peer would send it. This is worker `first` of `step`.
template <class Unit>
__device__ void replicate(Unit* out, const Unit* x, long long units, int copies, PeerContent content, int first,
                          int step) {
  constexpr int AT_ONCE = 8;
  for (long long start = first; start < units; start += AT_ONCE * step) {
    Unit loaded[AT_ONCE];
#pragma unroll
    for (int n = 0; n < AT_ONCE; ++n)
      if (start + n * step < units) loaded[n] = x[start + n * step];
    for (int peer = out == x; peer < copies; ++peer) {
#pragma unroll
      for (int n = 0; n < AT_ONCE; ++n) {
        long long i = start + n * step;
        if (i >= units) break;
        if constexpr (sizeof(Unit) < 4) out[peer * units + i] = loaded[n];
        else out[peer * units + i] = content.as_sent_by(peer, loaded[n], i);
      }
    }
  }
}

__device__ void replicate_bytes(char* out, const char* x, long long bytes, int copies, PeerContent content, int first,
                                int step) {
  if (out == x && copies == 1) return;
  long long alignment = (long long)out | (long long)x | bytes;
  if (alignment % 16 == 0) replicate((Vector*)out, (const Vector*)x, bytes / 16, copies, content, first, step);
  else if (alignment % 4 == 0) replicate((unsigned*)out, (const unsigned*)x, bytes / 4, copies, content, first, step);
  else replicate(out, x, bytes, copies, content, first, step);
}

// Sizes come in two halves, since a kernel's integers have 32 bits.
__device__ long long joined(unsigned high, unsigned low) { return 1ll * high << 32 | low; }

// The copy alone, on the whole card. With a `link`, it runs only while that is instant, in place of `nccl_call`'s.
extern "C" __global__ void __launch_bounds__(THREADS)
    copy_message(Link* link, char* out, const char* x, unsigned high, unsigned low, int copies, unsigned signs,
                 unsigned experts) {
  bool wanted = !link || link->instant;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  int first = blockIdx.x * THREADS + threadIdx.x;
  if (wanted) replicate_bytes(out, x, joined(high, low), copies, {signs, experts}, first, gridDim.x * THREADS);
}

// Each block holds a multiprocessor for the whole call, as NCCL's do. Its first warp keeps the time, and the rest copy.
extern "C" __global__ void __launch_bounds__(THREADS)
    nccl_call(Link* link, char* out, const char* x, unsigned high, unsigned low, int copies, unsigned signs,
              unsigned experts, unsigned sent_high, unsigned sent_low) {
  bool instant = link->instant;
  griddepcontrol_wait();
  if (threadIdx.x == 0) {
    long long bytes = joined(sent_high, sent_low);
    Nanoseconds began = globaltimer();
    Nanoseconds sent = blockIdx.x ? began + bytes / BYTES_PER_NS : link_send(link, began, bytes);
    if (blockIdx.x == 0) atomicAdd(&link->calls, 1ull);
    if (!instant) link_wait_until(sent + CALL_NS);
  } else if (threadIdx.x >= 32 && !instant) {
    int first = blockIdx.x * (THREADS - 32) + threadIdx.x - 32;
    replicate_bytes(out, x, joined(high, low), copies, {signs, experts}, first, gridDim.x * (THREADS - 32));
  }
}
