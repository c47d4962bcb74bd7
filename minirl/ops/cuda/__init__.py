"""Triton kernels, none of which is public.

Triton may be missing, or wrong on some card, so these modules are imported only behind a
self-check.
"""
