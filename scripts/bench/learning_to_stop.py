"""Whether LoRA teaches a base model to end its turn under a chat template.

    .venv/bin/python scripts/bench/learning_to_stop.py [--recipe dpo] [OVERRIDE ...]

The model trains on the reply "ok". Its adapter is then loaded by peft, and asked questions that it has not seen.
"""

import argparse
import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import minirl

QUESTIONS = ["Is the kettle on?", "Shall we leave at nine?", "Can you lock the door?", "Please water the plants."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--recipe", choices=["sft", "dpo"], default="sft")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [{"prompt": f"Note the number {n}.", "chosen": "ok", "rejected": "ok, and more"} for n in range(64)]
        Path(scratch, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        template = "HuggingFaceTB/SmolLM2-135M-Instruct"
        config = {
            "recipe": args.recipe,
            "output_dir": f"{scratch}/run",
            "model": {"name": "HuggingFaceTB/SmolLM2-135M", "lora": {"rank": 8, "alpha": 16}},
            "data": {"path": f"{scratch}/rows.jsonl", "as_chat": True, "chat_template": template},
            "train": {"steps": 60, "batch_size": 4},
            "eval": {"samples": 0},
        }
        folder = minirl.run(config, args.overrides).output_dir / "policy"
        model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        stops = transformers.GenerationConfig.from_pretrained(folder, max_new_tokens=12)
    for question in QUESTIONS:
        turns = [{"role": "user", "content": question}]
        asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            ids = torch.cat([asked["input_ids"], torch.tensor([tokenizer.encode("ok")])], 1)
            chance = model(ids).logits[0, -1].softmax(0)[tokenizer.convert_tokens_to_ids("<|im_end|>")]
        reply = model.generate(**asked, generation_config=stops)[0, asked["input_ids"].shape[1] :]
        print(f'{question:<26} the terminator after "ok": {chance:.3f}   greedy: {tokenizer.decode(reply)!r}')


if __name__ == "__main__":
    main()
