# Qwen3-30B-A3B with QLoRA, experts included, on a 24 GB card. Needs bitsandbytes.
# Never run on that card. Estimated before activations: 18.7 GB. `minirl tune` measures it on yours.
recipe: dpo
model:
  name: Qwen/Qwen3-30B-A3B
  precision: bf16-mixed
  quantize: nf4
  lora: {rank: 16}
  activation_checkpointing: true
  compile: true
data:
  path: trl-lib/ultrafeedback_binarized
  eval_split: test
  eval_limit: 256
  max_length: 2048
optimizer:
  schedule: cosine
  warmup_steps: 20
dpo:
  loss: {sigmoid: 1, sft: 1}  # the SFT term keeps the chosen replies likely
