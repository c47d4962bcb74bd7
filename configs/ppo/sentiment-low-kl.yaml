# The task of ppo/sentiment, for less KL at the same reward. Up to twenty minutes on one core.
recipe: ppo
model:
  name: distilbert/distilgpt2
  lora:
    rank: 16
data:
  path: bundled:review_openings.jsonl
  eval_fraction: 0.2
train:
  steps: 60
  batch_size: 8
optimizer:
  lr: 1.0e-3
  schedule: linear
rollout:
  max_new_tokens: 24
  temperature: 0.7
  stop: ["."]
  min_length: 6  # or it learns to say "great." and no more
  short_penalty: 6.0
rewards:
  sentiment:
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
ppo:
  group_size: 8
  kl_coef: 1.3
  critic:
    lr: 5.0e-5
eval:
  every: 20
  samples: 6
