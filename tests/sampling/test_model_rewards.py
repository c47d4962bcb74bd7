import json
from decimal import Decimal

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from minirl import InputError, MinirlError
from minirl.core.example import Example
from minirl.core.runtime import Runtime
from minirl.core.sizes import BatchSize
from minirl.models.pretrained import ModelSource
from minirl.sampling.builtin_rewards import exact_answer, final_number
from minirl.sampling.completer import Completion
from minirl.sampling.model_reward import ModelReward
from tests import toys
from tests.data.chat import assistant, system, user
from tests.toy_tokenizers import make_tokenizer

CLASSIFIER = "AutoModelForSequenceClassification"


def load(folder, label=None):
    source, runtime = ModelSource(str(folder), "rewards.r.model"), Runtime("cpu")
    return ModelReward(source, label, torch.float32, runtime, BatchSize("size", 50, runtime.device))


def own(folder, ids):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([ids])).logits[0]


def sample(prompt, text):
    return Completion(Example([0], source=prompt), [], text)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("pad", [None, 2])
def test_a_decoder_is_read_where_its_own_forward_reads(tmp_path, family, pad):
    toys.save_model(tmp_path, family, kind=CLASSIFIER, num_labels=1, pad_token_id=pad)
    reward, tokenizer = load(tmp_path), make_tokenizer()
    assert reward.scorer is not None
    inner = reward._example([5, 2], [7, 8, 2])
    assert inner.prompt + inner.completions[0] == ([5, 2, 7, 8] if pad else [5, 2, 7, 8, 2])
    texts = [("Hello", " you"), ("It is", " good and it is red" * 3), ("Colour:", "")]
    expected = [own(tmp_path, [*tokenizer.encode(prompt + text), 2]).item() for prompt, text in texts]
    assert reward([sample(*pair) for pair in texts]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("template", ["llama3", "chatml", "thinking"])
def test_chat_is_rendered_whole_with_the_reward_models_template(tmp_path, template):
    tokenizer = make_tokenizer(bos=True, template=template)
    toys.save_model(tmp_path, tokenizer=tokenizer, kind=CLASSIFIER, num_labels=1)
    chat = [{"role": "user", "content": "Hello"}]
    ids = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": "yes"}], return_dict=False)
    assert load(tmp_path)([sample(chat, "yes")]) == pytest.approx([own(tmp_path, ids).item()], abs=1e-5)


def test_a_short_context_keeps_the_completion(tmp_path):
    tokenizer = make_tokenizer(bos=True)
    toys.save_model(tmp_path, "gpt2", tokenizer=tokenizer, kind=CLASSIFIER, num_labels=1, max_position_embeddings=20)
    ids = [0, *tokenizer.encode(" the" * 17 + " good", add_special_tokens=False), 2]
    assert load(tmp_path)([sample(" the" * 99, " good")]) == pytest.approx([own(tmp_path, ids).item()], abs=1e-5)


def test_a_conversation_longer_than_the_context_loses_whole_turns(tmp_path):
    tokenizer = make_tokenizer(template="chatml")
    toys.save_model(tmp_path, "gpt2", tokenizer=tokenizer, kind=CLASSIFIER, num_labels=1, max_position_embeddings=70)
    kept = [system("Be"), user("Hello"), assistant("yes")]
    ids = tokenizer.apply_chat_template(kept, return_dict=False)
    chat = [kept[0], user(" the" * 60), assistant("no"), kept[1]]
    assert load(tmp_path)([sample(chat, "yes")]) == pytest.approx([own(tmp_path, ids).item()], abs=1e-5)


@pytest.fixture
def encoder(tmp_path):
    """Another vocabulary, three classes, and a context of six tokens."""
    words = "P U C S a b good bad"
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words.split())}, "U"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("C $A S", special_tokens=[("C", 2), ("S", 3)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="P")
    options = {"id2label": dict(enumerate("XYZ")), "pad_token_id": 0, "max_position_embeddings": 6}
    return toys.save_model(tmp_path / "encoder", "bert", tokenizer=tokenizer, kind=CLASSIFIER, **options)


def test_an_encoder_gives_its_labels_log_odds(encoder):
    chances = [own(encoder, ids).softmax(0)[1] for ids in ([2, 4, 6, 3], [2, 5, 5, 5, 7, 3])]
    scores = load(encoder, "Y")([sample("a", " good"), sample([{"role": "user", "content": "a a b b b"}], "bad")])
    assert scores == pytest.approx([chance.logit().item() for chance in chances], abs=1e-5)
    with pytest.raises(InputError, match=r"rewards\.r\.label must name one of the classes .*: X, Y, Z"):
        load(encoder)


def test_a_model_with_no_trained_head_is_refused(toy):
    with pytest.raises(InputError, match=r"no trained weights for score\.weight"):
        load(toy / "model")


def test_a_critic_that_reads_otherwise_is_refused(train, tmp_path, encoder):
    template = toys.save_model(tmp_path / "template", tokenizer=make_tokenizer(template="llama3"))
    short = toys.save_model(tmp_path / "short", max_position_embeddings=64)
    for folder, message in (encoder, "vocabulary"), (template, "template"), (short, "takes 64 tokens"):
        with pytest.raises(InputError, match=f"ppo.critic.name: .*{message}"):
            train("ppo", "ppo.critic.mode=separate", f"ppo.critic.name={folder}")


@pytest.fixture
def with_function(train, tmp_path):
    def run(source, *overrides, recipe="grpo"):
        (tmp_path / "mine.py").write_text(source)
        return train(recipe, f"rewards.low.function={tmp_path}/mine.py:f", *overrides)

    return run


def test_a_function_gets_what_it_accepts_as_trl_gives_it(with_function, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"Q{n}"}], "level": n} for n in range(4)]
    source = f"""
import json
async def f(completions, level, unused=1, **rest):
    json.dump([completions, level, rest], open({str(tmp_path / "seen")!r}, "w"))
    return level
"""
    run = with_function(source, f"data.path={toys.write_rows(tmp_path / 'rows.jsonl', rows)}", "rewards.low.weight=2")
    completions, levels, rest = json.loads((tmp_path / "seen").read_text())
    assert sorted(levels) == sorted([0, 1, 2, 3] * 3)
    assert rest["prompts"] == [rows[level]["prompt"] for level in levels]
    assert {(len(c), c[0]["role"]) for c in completions} == {(1, "assistant")}
    assert len(rest["completion_ids"]) == 12
    assert (run.metrics["reward"], run.metrics["reward/low"], run.metrics["equal_group_fraction"]) == (3, 1.5, 1)


@pytest.mark.parametrize("recipe", toys.ONLINE)
def test_a_function_may_decline(with_function, recipe):
    source = "def f(completions): return [None if n % 2 else float(n % 4) for n in range(len(completions))]"
    metrics = with_function(source, recipe=recipe).metrics
    assert (metrics["reward"], metrics["unrated_fraction"]) == (1, 0.5)
    assert "skipped" not in metrics


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("1 / 0", r"raised ZeroDivisionError: division by zero \(.*mine\.py, line 5\)"),
        ("[float('nan')] * len(completions)", "gave nan for"),
        ("[1.0]", "returned 1 rewards for 6 completions"),
        ("1.0", "must return a list"),
    ],
)
def test_a_failing_function_loses_no_step(with_function, train, tmp_path, failure, message):
    source = "calls = []\ndef f(completions):\n    calls.append(1)\n    if {}:\n        return {}\n"
    source += "    return [len(text) for text in completions]"
    with pytest.raises(MinirlError, match=f"rewards.low.*{message}") as caught:
        with_function(source.format("len(calls) == 3", failure), "train.steps=4")
    assert caught.value.status == 1
    assert (tmp_path / "run/checkpoints/step-000002").is_dir()
    mended = with_function(source.format("False", failure), "train.steps=4")
    straight = train("grpo", f"rewards.low.function={tmp_path}/mine.py:f", "train.steps=4", out="straight")
    toys.assert_same_run(mended, straight)


def test_a_function_that_needs_a_missing_column_is_refused_before_training(with_function, tmp_path):
    with pytest.raises(InputError, match="needs `answer`, and the data gives chosen, completion_ids"):
        with_function("def f(completions, answer): ...")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = <<3+4=7>>7\n#### 1,234,567", "1234567"),
        ("#### -10\nQuestion 2", "-10"),
        ("so she makes $1,000.50.", "1000.5"),
        ("it is 18.", "18"),
        ("16-3", "3"),
        ("1,2,3", "3"),
        ("a loss of -$5", "-5"),
        ("\\boxed{12{,}000} after 3 days", "12000"),
        ("about .5", "0.5"),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == Decimal(number)


def test_exact_answer():
    completions = ["18.0", [{"role": "assistant", "content": "180"}], "no idea", "7", "1"]
    assert exact_answer(completions, ["2 x 9\n#### 18", "18", "0", 7, None]) == [1, 0, 0, 1, None]
    with pytest.raises(ValueError, match="holds no number"):
        exact_answer(["1"], ["Paris"])
