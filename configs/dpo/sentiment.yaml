# distilgpt2 learns to prefer positive reviews from pairs. Minutes on a CPU.
recipe: dpo
model:
  name: distilbert/distilgpt2
data:
  path: bundled:review_pairs.jsonl
  eval_fraction: 0.2
train:
  epochs: 1
  batch_size: 16
optimizer:
  lr: 2.0e-5
dpo:
  loss: {sigmoid: 1, sft: 1}  # the SFT term keeps the chosen replies likely
eval:
  every: 5
