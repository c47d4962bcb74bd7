# SmolVLM learns which house a drawn flag is of. Under ten minutes on a CPU.
recipe: sft
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  path: bundled:flags.jsonl
  processor_kwargs: {do_image_splitting: false}   # 64 tokens for an image, and not 1,088
train:
  epochs: 6
  batch_size: 8
optimizer:
  lr: 2.0e-5
  schedule: linear
rollout:
  max_new_tokens: 8
rewards:
  right:
    function: bundled:flags.py:right_house
eval:
  temperature: 0
  samples: 0
  sets:
    test: {path: bundled:flags_test.jsonl, rows: prompts}
    shuffled: {path: bundled:flags_shuffled.jsonl, rows: prompts}   # the same rows, with their pictures mixed up
