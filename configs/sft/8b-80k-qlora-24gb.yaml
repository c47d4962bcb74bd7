# Llama 3.1 8B with QLoRA on rows of 80,000 tokens, on a 24 GB card. Needs bitsandbytes, and 21 GB of the host's memory.
# Never run on that card. Estimated before activations: 7.4 GB. `minirl tune` measures it on yours.
recipe: sft
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  precision: bf16-mixed
  quantize: nf4
  lora: {rank: 32}
  activation_offloading: true
data:
  path: zai-org/LongAlign-10k
  eval_fraction: 0.002
  max_length: 80000
train:
  batch_size: 2
optimizer:
  schedule: cosine
  warmup_steps: 20
