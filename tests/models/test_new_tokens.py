"""Tokens that a model lacks or has never been trained on."""

import json

import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from minirl import InputError
from minirl.cli import main
from minirl.data.batch import Batch, Example
from minirl.models import vocabulary
from tests import toys
from tests.data.chat import assistant, trained_text, user
from tests.toy_tokenizers import SPECIAL, TEMPLATES, make_tokenizer

CAUSAL, SIZE = transformers.AutoModelForCausalLM, len(make_tokenizer())
START, END = SPECIAL.index("<|im_start|>"), SPECIAL.index("<|im_end|>")
FOREIGN = TEMPLATES["chatml"].replace("<|im_start|>", "<turn>").replace("<|im_end|>", "</turn>")


def rows_of(trainer):
    rows = vocabulary.of(trainer.recipe.policy.model.get_input_embeddings())
    return rows.ids if rows else []


def template(folder, text):
    (folder / "chat.jinja").write_text(text)
    return "data.as_chat=true", f"data.chat_template={folder}/chat.jinja"


@pytest.mark.parametrize(("recipe", "tied"), [("sft", False), ("dpo", True)])
def test_lora_teaches_a_base_model_to_stop(recipe, tied, train, tmp_path):
    base = toys.save_base_model(tmp_path / "base", tie_word_embeddings=tied)
    rows = [{"prompt": row["prompt"], "chosen": "ok", "rejected": "ok and on and on"} for row in toys.pairs(8)]
    settings = [f"model.name={base}", f"data.path={toys.write_rows(tmp_path / 'rows.jsonl', rows)}", "train.steps=30"]
    settings += [*template(tmp_path, TEMPLATES["chatml"]), "model.lora.rank=4", "optimizer.lr=0.02"]
    run = train(recipe, *settings, *["dpo.loss={sigmoid: 1, sft: 1}"] * (recipe == "dpo")).output_dir
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "policy")
    asked = tokenizer.apply_chat_template([{"role": "user", "content": rows[0]["prompt"]}], add_generation_prompt=True)
    ids = torch.tensor([asked["input_ids"] + tokenizer.encode("ok")])
    # Six rows were alike, so a frozen head could give the terminator a sixth at most.
    assert peft.AutoPeftModelForCausalLM.from_pretrained(run / "policy")(ids).logits[0, -1].softmax(0)[END] > 0.9


@pytest.mark.parametrize(("recipe", "warned"), [("sft", False), ("dpo", True), ("grpo", True)])
def test_a_warning_says_that_preferences_do_not_teach_a_base_model_to_stop(recipe, warned, assemble, tmp_path, capsys):
    settings = f"model.name={toys.save_base_model(tmp_path / 'base')}", "model.lora.rank=2"
    assemble(recipe, *settings, *template(tmp_path, TEMPLATES["chatml"]))
    assert ("never learned to end a turn" in capsys.readouterr().err) == warned
    assemble(recipe, *settings)
    assert "never learned" not in capsys.readouterr().err


def test_only_untrained_rows_of_tokens_in_use_train(assemble, tmp_path):
    lora = "model.lora.rank=2"
    assert rows_of(assemble("sft", lora, "data.as_chat=true")) == []
    base = toys.save_base_model(tmp_path / "base")
    assert rows_of(assemble("sft", lora, f"model.name={base}")) == []
    make_tokenizer().save_pretrained(base)  # some base models come with a template
    assert rows_of(assemble("sft", lora, f"model.name={base}", "data.as_chat=true")) == [START, END]
    assert rows_of(assemble("sft", lora, "model.add_tokens=['<think>', '<new>']")) == [SIZE - 2, SIZE]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma4_text", "phi", "qwen3_5"])
def test_rows_have_the_values_and_gradients_of_whole_matrices(family, load, tmp_path):
    start = toys.save_model(tmp_path / "start", family)
    ids = [SIZE, SIZE + 1]
    policy = load(start, rank=2, tokens=vocabulary.TokenUse(SIZE + 1, SIZE + 2, new=frozenset(ids)))
    stock = type(policy.model).from_pretrained(start, attn_implementation="eager")
    layers = [
        (getattr(policy.model, n)(), getattr(stock, n)()) for n in ("get_input_embeddings", "get_output_embeddings")
    ]
    for ours, own in layers:
        own.weight.data[ids] = vocabulary.of(ours).rows.data.normal_(std=0.2)
    batch = Batch([Example([5, SIZE, 9], [[SIZE + 1, 7, SIZE], [8, SIZE + 1]]), Example([SIZE + 1], [[SIZE, 4]])])
    found, expected = policy.logprobs(batch), toys.own_logprobs(stock, batch)
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-5)
    (found.sum() + expected.sum()).backward()
    for ours, own in layers:
        torch.testing.assert_close(vocabulary.of(ours).rows.grad, own.weight.grad[ids], rtol=1e-3, atol=1e-4)
        assert not ours.weight.requires_grad


@pytest.mark.parametrize(("recipe", "rank", "tied"), [("sft", 0, True), ("dpo", 2, True), ("ppo", 2, False)])
@pytest.mark.slow
def test_added_tokens_grow_the_model_and_survive_a_resume_and_an_export(recipe, rank, tied, train, tmp_path, capsys):
    start = toys.save_model(
        tmp_path / "start", vocab_size=SIZE, tie_word_embeddings=tied, tokenizer=make_tokenizer(template=None)
    )
    settings = [f"model.name={start}", f"model.lora.rank={rank}", "model.add_tokens=['<turn>', '</turn>']"]
    settings += [*template(tmp_path, FOREIGN), "optimizer.lr=0.01"]
    settings += ["rollout.stop_token_ids=[]", "ppo.critic.mode=separate", f"ppo.critic.name={start}"] * (
        recipe == "ppo"
    )
    whole = train(recipe, *settings, "train.steps=3", out="whole")
    train(recipe, *settings)
    run = train(recipe, *settings, "train.steps=3")
    toys.assert_same_run(run, whole)
    assert "lacks" not in capsys.readouterr().err
    assert abs(toys.lines(run)[0].get("kl", 0)) < 1e-4
    assert toys.lines(run)[-1].get("sampler_gap", 0) < 1e-4

    assert main(["export", str(run.output_dir), str(tmp_path / "out")]) == 0
    assert main(["generate", str(run.output_dir), "Hello", "--max-new-tokens", "2"]) == 0
    model, tokenizer = (
        CAUSAL.from_pretrained(tmp_path / "out"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    assert tokenizer.encode("<turn></turn>") == [SIZE, SIZE + 1] and SIZE + 1 in model.generation_config.eos_token_id
    before = load_file(start / "model.safetensors")["model.embed_tokens.weight"]
    after = model.get_input_embeddings().weight
    assert len(after) == SIZE + 2 and (after[SIZE:] - before.mean(0)).abs().amax(1).min() > 0.005
    if rank:
        assert after[:SIZE].equal(before)
        batch = Batch([Example([SIZE, 9], [[7, SIZE + 1, SIZE]])])
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.output_dir / "policy")
        torch.testing.assert_close(
            toys.own_logprobs(adapted, batch), toys.own_logprobs(model, batch), rtol=0, atol=1e-4
        )
        again = "optimizer.lr=0", "train.steps=1", "data.as_chat=true", "model.lora.rank=2"
        continued = train("sft", f"model.name={run.output_dir}/policy", *again, out="continued").output_dir
        torch.testing.assert_close(
            *(load_file(f / "policy/adapter_model.safetensors") for f in (continued, run.output_dir))
        )


@pytest.mark.parametrize("rank", [0, 2])
def test_a_pad_or_chat_token_beyond_the_embeddings(rank, train, toy, tmp_path, capsys):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    start = toys.save_model(tmp_path / "start", tokenizer=tokenizer, vocab_size=SIZE)
    settings = f"model.name={start}", f"model.lora.rank={rank}", "data.as_chat=true"
    kind = transformers.AutoModelForSequenceClassification
    assert kind.from_pretrained(train("reward", *settings).output_dir / "reward").config.vocab_size == SIZE

    tokenizer.add_tokens(["<turn>", "</turn>"], special_tokens=True)
    tokenizer.chat_template = FOREIGN
    tokenizer.save_pretrained(start)
    (tmp_path / "sft.yaml").write_text(yaml.safe_dump(toys.config(toy, "sft", tmp_path / "sft")))
    assert main(["check", str(tmp_path / "sft.yaml"), *settings]) == 0
    assert f"They will grow to {SIZE + 3}" in capsys.readouterr().out
    reward = train("reward", *settings, out="chat").output_dir / "reward"
    assert kind.from_pretrained(reward)(torch.tensor([[SIZE + 1, SIZE + 2]])).logits.isfinite().all()
    assert train("grpo", *settings, "rollout.stop_token_ids=[]", f"rewards.judge.model={reward}", out="grpo").step == 2


def test_a_held_out_token_without_an_embedding_is_named(assemble, tmp_path):
    start = toys.save_model(tmp_path / "start", vocab_size=SIZE - 2)
    rows = toys.write_rows(tmp_path / "held.jsonl", [{"prompt": "Hello", "completion": "<think>"}])
    with pytest.raises(InputError, match=r"token <think>, for which .* model\.add_tokens"):
        assemble("sft", f"model.name={start}", f"data.eval_path={rows}")


def test_a_borrowed_template_with_foreign_tokens_names_the_key(assemble, tmp_path, capsys):
    assemble("sft", *template(tmp_path, TEMPLATES["llama3"]))
    assert "warning" not in capsys.readouterr().err
    assemble("sft", *template(tmp_path, FOREIGN))
    advice = capsys.readouterr().err.partition("set model.add_tokens: ")[2].splitlines()[0]
    assert sorted(json.loads(advice)) == ["</turn>", "<turn>"]


def test_a_new_token_is_read_in_the_data_unless_it_marks_turns(assemble, tmp_path):
    rows = toys.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi </turn>", "completion": "<move>"}])
    tokens = "model.add_tokens=['<turn>', '</turn>', '<move>']"
    (example,) = assemble("sft", *template(tmp_path, FOREIGN), tokens, f"data.path={rows}").run.data.take([0])
    assert example.prompt.count(SIZE + 1) == 1 and example.completions == [[SIZE + 2, SIZE + 1]]
    for wrong, cause in ("['']", "an empty string"), ("[a1, a1]", "'a1' twice"):
        with pytest.raises(InputError, match=cause):
            assemble("sft", f"model.add_tokens={wrong}")


def test_a_token_that_the_vocabulary_has_keeps_its_id_and_one_that_cannot_be_decoded_is_refused(assemble):
    trainer = assemble("sft", "model.lora.rank=2", 'model.add_tokens=[" the", "\\n"]')
    assert len(trainer.run.tokenizer) == SIZE
    assert rows_of(trainer) == sorted(make_tokenizer().encode(" the\n"))
    with pytest.raises(InputError, match="would decode a token"):
        assemble("sft", "model.add_tokens=[é]")


def test_an_added_token_that_no_row_has_is_named(assemble, capsys):
    assemble("sft", "model.add_tokens=[Review, <unused>]")
    assert "no training row has '<unused>'\n" in capsys.readouterr().err


def test_a_borrowed_templates_end_of_a_call_is_named_and_trained(assemble, tmp_path, capsys):
    text = TEMPLATES["chatml"].replace("{{ close }}", "{{ '<|call|>' if m.tool_calls else close }}")
    call = assistant("", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {}}}])
    rows = [{"messages": [user("a"), call, {"role": "tool", "content": "7"}, assistant("b")]}]
    settings = *template(tmp_path, text), f"data.path={toys.write_rows(tmp_path / 'rows.jsonl', rows)}"
    assemble("sft", *settings)
    assert 'model.add_tokens: ["<|call|>"]' in capsys.readouterr().err
    trainer = assemble("sft", *settings, "model.add_tokens=[<|call|>]")
    assert trained_text(trainer.run.data.take([0])[0], trainer.run.tokenizer)[0].endswith("</call><|call|>")
