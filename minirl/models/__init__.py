"""Stock transformers models, run on the fast path where they prove equal to it."""
