"""The generator: continuous batching, the paged cache, CUDA graphs and token sampling.

Each request brings a uniform number for each position. Apart from rounding, a sample therefore
depends neither on the number of slots nor on the other requests.

Which episodes are decoded together depends on how long their calls take, and that changes the last
digits of the logits. So episodes draw by Gumbel-max. In float32 on a CPU, a near tie is then
decided by a pass over that row alone, and the log-probs are scored again when all are over.
"""
