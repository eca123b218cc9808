"""Triton kernels for Hopper. Each has the name and signature of its torch reference in `braid.ops`."""
