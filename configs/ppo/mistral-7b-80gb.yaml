# Mistral-7B with four full models on an 80 GB card. Needs bitsandbytes.
# Never run on that card. Estimated before activations: 57.7 GB. `minirl tune` measures it on yours.
recipe: ppo
model:
  name: mistralai/Mistral-7B-Instruct-v0.2
  precision: bf16
  activation_checkpointing: true
  compile: true
data:
  path: trl-lib/ultrafeedback-prompt
  max_length: 570  # 512 of prompt
train:
  steps: 500
  batch_size: 128
optimizer:
  name: paged_adamw_8bit  # an estimated 29 GB more, paged to the host's memory
  in_backward: true
  max_grad_norm: null
  lr: 3.0e-6
rollout:
  max_new_tokens: 58
  temperature: 0.7
  stop: ["."]
  batch_size: 64
rewards:
  preference: {model: weqweasdas/RM-Mistral-7B}
ppo:
  minibatches: 8  # each is one pass of up to 16 x 570 tokens
  kl_coef: 0.01
  critic: {mode: separate}
