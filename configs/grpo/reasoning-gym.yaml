# SmolLM2 learns sums that reasoning-gym generates and scores. Needs pip install reasoning-gym. Minutes on a CPU.
recipe: grpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: bundled:gym_tasks.jsonl
  eval_fraction: 0.2
train:
  steps: 10
  batch_size: 6
optimizer:
  lr: 2.0e-5
rollout:
  agent: bundled:gym_agent.py:solve
  max_new_tokens: 24
grpo:
  group_size: 8
