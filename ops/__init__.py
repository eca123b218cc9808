"""Every kernel, beside its torch reference. The reference is the specification, the CPU path and the test oracle."""
