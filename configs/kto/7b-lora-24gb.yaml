# Qwen2.5-7B with LoRA on a 24 GB card.
# Never run on that card. Estimated before activations: 15.9 GB. `minirl tune` measures it on yours.
recipe: kto
model:
  name: Qwen/Qwen2.5-7B-Instruct
  precision: bf16-mixed
  lora: {rank: 16}
  activation_checkpointing: true
  compile: true
data:
  path: trl-lib/kto-mix-14k
  eval_split: test
  eval_limit: 256
  max_length: 2048
optimizer:
  schedule: cosine
  warmup_steps: 20
