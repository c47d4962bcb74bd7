"""The generator: continuous batching, the paged cache, CUDA graphs and token sampling."""
