"""The CUDA back end. Only `device` calls CuPy."""
