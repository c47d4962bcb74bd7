# SmolLM2 learns to ask for a person's record, and to answer from it. Minutes on a CPU.
recipe: grpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: bundled:lookup.jsonl
  as_chat: true
  system: Be brief.
  eval_fraction: 0.2
train:
  steps: 12
  batch_size: 6
optimizer:
  lr: 3.0e-5
rollout:
  environment: bundled:lookup.py:Lookup
  max_turns: 2
  max_new_tokens: 64
  temperature: 0.8
  stop: [".", "\n"]
grpo:
  group_size: 8
eval:
  every: 4
