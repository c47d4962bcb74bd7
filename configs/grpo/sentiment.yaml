# distilgpt2 learns to write positive reviews from a sentiment classifier. Minutes on a CPU.
recipe: grpo
model:
  name: distilbert/distilgpt2
data:
  path: bundled:review_openings.jsonl
  eval_fraction: 0.2
train:
  steps: 15
  batch_size: 8
optimizer:
  lr: 5.0e-5
rollout:
  max_new_tokens: 24
  temperature: 0.7
  stop: ["."]
  min_length: 6  # or it learns to say "great." and no more
  short_penalty: 6.0
  missing_end_penalty: 4.0
rewards:
  sentiment:
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
grpo:
  group_size: 4
  kl_coef: 0.1
eval:
  every: 5
  samples: 6
