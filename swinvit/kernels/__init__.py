"""Triton kernels, each beside its plain PyTorch reference."""

import os

# The kernels were tuned with products and sums fused, which Triton stops doing by default in version 3.10.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
