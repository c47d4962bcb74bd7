# SmolLM2-135M learns to finish reviews as SmolLM2-360M does. Minutes on a CPU.
recipe: distill
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: bundled:review_openings.jsonl
  prompt_template: "Finish this review in one sentence: {prompt}"
  as_chat: true
  system: You write reviews.
  eval_fraction: 0.2
train:
  steps: 16
  batch_size: 16
optimizer:
  lr: 2.0e-5
  schedule: linear
rollout:
  max_new_tokens: 40
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
eval:
  every: 8
