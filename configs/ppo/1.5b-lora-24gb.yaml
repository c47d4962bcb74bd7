# Qwen2.5-1.5B with LoRA against a 1.7B reward model on a 24 GB card.
# Never run on that card. Estimated before activations: 7.2 GB. `minirl tune` measures it on yours.
recipe: ppo
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  precision: bf16-mixed
  lora: {rank: 16}
  activation_checkpointing: true
  compile: true
data:
  path: trl-lib/ultrafeedback-prompt
  eval_split: test
  eval_limit: 128
  max_length: 1024  # what the card was counted for
train:
  steps: 500
  batch_size: 64
rollout:
  max_new_tokens: 512
  temperature: 0.7
  missing_end_penalty: 1.0
rewards:
  preference: {model: Skywork/Skywork-Reward-V2-Qwen3-1.7B}
ppo:
  minibatches: 2
  critic: {mode: separate}
