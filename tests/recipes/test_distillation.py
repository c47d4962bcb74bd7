"""Distillation against the formula, written out on the stock models."""

import pytest
import torch
import transformers

from minirl import InputError
from minirl.cli import main
from minirl.config import load
from minirl.train.memory import Estimator
from minirl.train.setup import Setup
from tests import toys
from tests.ops.test_divergence import plain
from tests.toy_tokenizers import make_tokenizer

SIZE = len(make_tokenizer())
# The teacher's family, its shape, the run's overrides and its beta.
TEACHERS = {
    "wider": ("llama", {"hidden_size": 64}, [], 0.4),
    "padded": ("qwen2", {"vocab_size": 512}, [], 1),
    "less padded than the student": ("llama", {"vocab_size": SIZE}, [], 0.4),
    "soft-capped": ("gemma2", {}, [], 1),
    "recurrent": ("mamba", {}, [], 0.4),
    "in bf16": ("llama", {}, ["model.frozen_precision=bf16"], 1),
    "with its own logits": ("llama", {"vocab_size": SIZE}, [], 0.4),
}


@pytest.mark.parametrize("kind", TEACHERS)
def test_a_step(train, toy, tmp_path, monkeypatch, rollouts, kind):
    family, shape, overrides, beta = TEACHERS[kind]
    folder = toys.save_model(tmp_path / "teacher", family, seed=2, **shape)
    if "own logits" in kind:
        monkeypatch.setattr(
            "minirl.models.selfcheck.check_head", lambda model, *_: 1 / (model.config.vocab_size - SIZE)
        )
    run = train("distill", f"distill.teacher={folder}", f"distill.beta={beta}", "train.steps=1", *overrides)

    student = transformers.AutoModelForCausalLM.from_pretrained(toy / "model")
    options = {"dtype": torch.bfloat16 if overrides else None, "attn_implementation": "eager"}  # which has the soft cap
    teacher = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    table, losses = teacher.get_input_embeddings(), []
    if table.num_embeddings == SIZE:  # it reads the student's padding as the mean token
        rows = torch.cat([table.weight, table.weight.mean(0).expand(toys.VOCABULARY - SIZE, -1)])
        teacher.set_input_embeddings(torch.nn.Embedding.from_pretrained(rows))
        assert any(max(example.completions[0][:-1], default=0) >= SIZE for example in rollouts[0].batch.examples)
    for example in rollouts[0].batch.examples:
        ids, start = torch.tensor([example.prompt + example.completions[0]]), len(example.prompt) - 1
        ours, theirs = (model(ids).logits[0, start:-1].double() / 0.8 for model in (student, teacher))
        losses.append(plain(ours, theirs.detach(), beta))
    loss = torch.cat(losses).mean()
    norm = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, student.parameters())]).norm()
    rounding = 3e-2 if overrides else 1e-4  # two ways of computing in bf16
    assert (run.metrics["loss"], run.metrics["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=rounding)
    assert not {"reward", "unrated_fraction"} & set(run.metrics)


def test_the_held_out_kl_is_the_same_for_any_beta_and_0_for_the_model_itself(train, toy):
    def start(*overrides, out):
        run = train("distill", "train.steps=1", f"data.eval_path={toy}/pairs.jsonl", *overrides, out=out)
        return toys.lines(run, evaluations=True)[0]

    reverse, mixed = start(out="reverse"), start("distill.beta=0.5", out="mixed")
    assert reverse["eval/loss"] == reverse["eval/teacher_kl"] == mixed["eval/teacher_kl"] > 2 * mixed["eval/loss"]
    assert start(f"distill.teacher={toy}/model", "model.lora.rank=2", out="same")["eval/teacher_kl"] < 1e-6


def test_another_tokenizer_is_refused_by_run_and_by_check(train, tmp_path, capsys):
    run, tokenizer = train("distill", "train.steps=1"), make_tokenizer()
    other = toys.save_model(tmp_path / "other", tokenizer=tokenizer)
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("</think>", "</other>"))
    with pytest.raises(InputError, match=f"distill.teacher: .* another vocabulary .* at token {SIZE - 1}, '</think>'"):
        train("distill", f"distill.teacher={other}", out="refused")
    assert main(["check", str(run.output_dir), f"distill.teacher={other}"]) == 2
    assert "another vocabulary" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"distill\.teacher: not what it was"):
        train("distill", f"distill.teacher={toys.save_model(tmp_path / 'changed', seed=5)}")


def test_the_estimate_counts_the_teacher(toy, tmp_path):
    def weights(recipe):
        job = load(toys.config(toy, recipe, tmp_path))
        return Estimator(job, Setup(job).start, "cpu", "fp32").footprint().weights

    teacher = transformers.AutoModelForCausalLM.from_pretrained(toy / "teacher")
    assert weights("distill") - weights("sft") == 4 * teacher.num_parameters()
