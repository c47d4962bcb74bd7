# gpt-oss-20b with QLoRA, experts included, on a 16 GB card with bf16. Needs bitsandbytes.
# Never run on that card. Estimated before activations: 13.3 GB. `minirl tune` measures it on yours.
recipe: sft
model:
  name: openai/gpt-oss-20b
  precision: bf16-mixed
  quantize: nf4
  lora: {rank: 8}
  activation_offloading: true
data:
  path: trl-lib/Capybara
  eval_split: test
  eval_limit: 128
  max_length: 2048
train:
  batch_size: 8
optimizer:
  schedule: cosine
  warmup_steps: 20
