# Qwen2.5-7B on GSM8K, every weight, on an 80 GB card. Needs bitsandbytes.
# Never run on that card. Estimated before activations: 45.9 GB. `minirl tune` measures it on yours.
recipe: grpo
model:
  name: Qwen/Qwen2.5-7B-Instruct
  precision: bf16
  activation_checkpointing: true
  compile: true
data:
  path: openai/gsm8k
  subset: main
  eval_split: test
  eval_limit: 256
  prompt_template: "{question}\nThink step by step, and end with #### and the number."
  as_chat: true
  max_length: 1024  # what the card was counted for
rollout:
  max_new_tokens: 512
rewards:
  correct: {function: exact_answer}
train:
  steps: 500
  batch_size: 16
grpo:
  group_size: 8
optimizer:
  name: adamw_8bit
