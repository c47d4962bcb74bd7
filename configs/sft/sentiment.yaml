# distilgpt2 imitates positive reviews. Minutes on a CPU.
recipe: sft
model:
  name: distilbert/distilgpt2
data:
  path: bundled:review_pairs.jsonl
  eval_fraction: 0.2
train:
  epochs: 2
  batch_size: 16
optimizer:
  lr: 5.0e-5
eval:
  every: 10
