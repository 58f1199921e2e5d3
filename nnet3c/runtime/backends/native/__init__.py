"""The CPU back end, whose kernels are generated with llvmlite."""
