# Qwen2.5-7B, every weight, on an 80 GB card. Needs bitsandbytes.
# Never run on that card. Estimated before activations: 45.9 GB. `minirl tune` measures it on yours.
recipe: dpo
model:
  name: Qwen/Qwen2.5-7B-Instruct
  precision: bf16
  activation_checkpointing: true
  compile: true
data:
  path: trl-lib/ultrafeedback_binarized
  eval_split: test
  eval_limit: 256
  max_length: 2048
optimizer:
  name: adamw_8bit
  lr: 5.0e-7
  schedule: cosine
  warmup_steps: 20
dpo:
  loss: {sigmoid: 1, sft: 1}  # the SFT term keeps the chosen replies likely
