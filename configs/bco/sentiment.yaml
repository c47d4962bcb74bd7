# distilgpt2 learns to prefer positive reviews from labelled rows. Minutes on a CPU.
recipe: bco
model:
  name: distilbert/distilgpt2
data:
  path: bundled:review_pairs.jsonl
  eval_fraction: 0.2
train:
  epochs: 1
  batch_size: 32
optimizer:
  lr: 2.0e-5
eval:
  every: 5
