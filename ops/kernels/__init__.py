"""The GPU kernels, in Triton, Gluon and CUDA C++. `table.py` lists the one for each op."""
