"""Speed, side by side in one run: `python -m benchmarks --help`."""

import os

# Libraries ask on import whether there is a GPU. Asking CUDA itself would leave forked workers without it.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
