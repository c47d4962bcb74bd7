# distilgpt2 becomes a reward model that prefers positive reviews. Minutes on a CPU.
recipe: reward
model:
  name: distilbert/distilgpt2
data:
  path: bundled:review_pairs.jsonl
  eval_fraction: 0.2
train:
  epochs: 1
  batch_size: 16
optimizer:
  lr: 5.0e-5
eval:
  every: 5
