# The task of grpo/lookup, played by a plain script on the openai package. Minutes on a CPU.
recipe: grpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: bundled:lookup.jsonl
  eval_fraction: 0.2
train:
  steps: 12
  batch_size: 6
optimizer:
  lr: 3.0e-5
rollout:
  agent: bundled:lookup_agent.py:solve
  max_new_tokens: 32
  temperature: 0.8
grpo:
  group_size: 8
eval:
  every: 4
