"""Stock transformers models: loading them, and running them on fast paths that prove equal.

Start at `load.py`. It turns a `ModelSource` into a `Policy`, a `Scorer` or one of their kin.
"""
