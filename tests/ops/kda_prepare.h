// The emulator's float16 lacks the range of the overlaps' factors. Here each half of a pair is the index of a float.
float factor_values[1 << 16];
unsigned short factor_count;

unsigned factor_pair(float low, float high) {
  unsigned short at = factor_count += 2;
  factor_values[at] = low, factor_values[at + 1] = high;
  return at | unsigned(at + 1) << 16;
}

void factor_mma(float (&total)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma_with([](unsigned short at) { return factor_values[at]; }, total, a, b0, b1);
}
