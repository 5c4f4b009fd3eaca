"""Real NCCL jobs of two to four ranks on one GPU. `python tests/gpu_summary.py` runs them."""
