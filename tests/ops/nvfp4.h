// What only nvfp4.cu asks of the GPU, for emulator.h.
void red_release_gpu(int* counter) { ++*counter; }
int ld_acquire_gpu(const int* counter) { return *counter; }

unsigned raised(unsigned short scales) { return scales; }

unsigned scaled(unsigned pair, unsigned scales, int which) {
  unsigned byte = scales >> 8 * which,
           bits[] = {pair << 16, pair & 0xffff0000, (byte & 128) << 24 | (byte & 127) << 20};
  float* values = (float*)bits;
  return cvt_bf16x2(values[0] * 0x1p239 * values[2], values[1] * 0x1p239 * values[2]);
}
