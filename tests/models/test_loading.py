"""What `load_model` gives in each role, and what it refuses."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minirl import InputError
from minirl.config.settings import ModelSettings
from minirl.data.batch import Batch, Example
from minirl.models.load import load_model
from minirl.models.scorer import Embedder
from minirl.models.source import ModelSource
from minirl.models.vocabulary import TokenUse
from minirl.runs.former_models import Format2Source
from minirl.runtime import Runtime
from tests import toys

CLASSIFIER = "AutoModelForSequenceClassification"
ROWS = [[5, 6, 7, 8], [9, 10]]


@pytest.mark.parametrize("role", ["policy", "reward", "critic"])
def test_a_model_that_trains_does_so_in_full_or_in_its_adapters_and_head(load, toy, role):
    whole = load(toy / "model", role)
    assert all(weight.requires_grad for weight in whole.model.parameters())
    trained = load(toy / "model", role, rank=2).named_parameters()
    heads = {name for name in trained if ".lora_" not in name}
    assert len(trained) > len(heads)
    assert heads == {"policy": set(), "reward": {"score.weight"}, "critic": {"score.weight", "score.bias"}}[role]


def test_a_teacher_is_frozen_and_reads_ids_that_it_never_predicts(load, toy):
    tokens = TokenUse(size=toys.VOCABULARY + 8)
    teacher = load(toy / "teacher", "teacher", rank=2, tokens=tokens)
    assert not teacher.named_parameters()
    batch = toys.random_batch()
    own = toys.own_logprobs(transformers.AutoModelForCausalLM.from_pretrained(toy / "teacher"), batch)
    torch.testing.assert_close(teacher.logprobs(batch), own, rtol=0, atol=5e-5)
    assert teacher.logprobs(Batch([Example([tokens.size - 1], [[5]])])).isfinite().all()


@pytest.mark.parametrize(("labels", "column"), [(1, 0), (3, 2)])
def test_a_classifier_gives_its_own_score_or_the_log_odds_of_a_class(load, tmp_path, labels, column):
    folder = toys.save_model(tmp_path, kind=CLASSIFIER, num_labels=labels)
    classifier = load(folder, "classifier")
    assert (classifier.packed is None) == classifier.padded == (labels > 1)
    assert not any(weight.requires_grad for weight in classifier.model.parameters())

    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    logits = torch.cat([stock(torch.tensor([row])).logits for row in ROWS])
    expected = logits[:, 0] if labels == 1 else logits.softmax(1)[:, column].logit()
    scores = classifier.scores(Batch([classifier.example(row) for row in ROWS]), column)
    torch.testing.assert_close(scores, expected, rtol=0, atol=5e-5)


def test_an_encoder_gives_vectors_of_unit_length(load, toy):
    embedder = load(toy / "model", "encoder")
    assert isinstance(embedder, Embedder)
    vectors = embedder([Example([0], source=text) for text in ("Hello", "Is it good?")])
    torch.testing.assert_close(vectors.norm(dim=1), torch.ones(2))


@pytest.mark.parametrize(
    ("family", "kind", "task"),
    [
        ("llama", "AutoModelForCausalLM", "CAUSAL_LM"),
        ("gpt2", "AutoModelForCausalLM", "CAUSAL_LM"),
        ("bert", "AutoModel", "FEATURE_EXTRACTION"),
        ("bert", "AutoModelForMaskedLM", None),  # it has no pooler
    ],
)
def test_an_encoder_has_its_adapter_except_in_a_run_of_an_earlier_format(load, tmp_path, family, kind, task):
    base = toys.save_model(tmp_path / "base", family, kind=kind, pad_token_id=0)
    config = peft.LoraConfig(task_type=task, init_lora_weights=False)
    adapted = peft.get_peft_model(getattr(transformers, kind).from_pretrained(base), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    embedder = load(tmp_path / "adapter", "encoder")
    ids = torch.tensor([embedder.tokenizer("Is it good?")["input_ids"]])
    hidden = adapted(input_ids=ids, output_hidden_states=True).hidden_states[-1]
    expected = torch.nn.functional.normalize(hidden.mean(1))
    examples = [Example([0], source="Is it good?")]
    torch.testing.assert_close(embedder(examples), expected)

    source = Format2Source(str(tmp_path / "adapter"), "bco.embedding_model")
    former = load_model(source, "encoder", Runtime("cpu"), ModelSettings(name=source.name))
    assert former(examples).equal(load(base, "encoder")(examples))
    assert not former(examples).allclose(expected, atol=1e-4)


@pytest.mark.parametrize(
    ("role", "cause"),
    [
        ("policy", "it is not a model to train"),
        ("critic", "it is not a model to train"),
        ("teacher", "its output would be random"),
        ("encoder", "its output would be random"),
        ("classifier", "its scores would be random"),
    ],
)
def test_a_model_that_lacks_a_weight_is_refused(load, toy, tmp_path, role, cause):
    folder = shutil.copytree(toy / "model", tmp_path / "model")
    weights = load_file(toy / "model/model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=rf"norm\.weight, so {cause}"):
        load(folder, role)


def test_a_source_makes_others_of_its_own_class(load, toy, tmp_path):
    class OwnSource(ModelSource):
        pass

    load(toy / "model", rank=2).save(tmp_path / "adapter")
    adapter = OwnSource(str(tmp_path / "adapter"), "model.name", trust_remote_code=True)
    for other in adapter.base, adapter.other("maker/model", "key"):
        assert type(other) is OwnSource
        assert other.trust_remote_code
        assert other.pins is adapter.pins
