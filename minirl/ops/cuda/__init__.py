"""Triton kernels. Triton may be missing, so they are imported only behind a self-check. Nothing here is public."""
