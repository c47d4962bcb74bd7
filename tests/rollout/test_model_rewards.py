import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from minirl import InputError
from minirl.allocation import BatchSize
from minirl.config.settings import ModelSettings
from minirl.data.batch import Example
from minirl.models.load import load_model
from minirl.models.source import ModelSource
from minirl.rollout.reward_model import RewardModel
from minirl.rollout.trajectory import Trajectory
from minirl.runtime import Runtime
from tests import toys
from tests.data.chat import assistant, system, user
from tests.toy_tokenizers import make_tokenizer

CLASSIFIER = "AutoModelForSequenceClassification"


def load(folder, label=None):
    source = ModelSource(str(folder), "rewards.r.model")
    runtime = Runtime("cpu")
    classifier = load_model(source, "classifier", runtime, ModelSettings(name=source.name))
    return RewardModel(source, classifier, label, BatchSize("size", 50, runtime.device), truncates=True)


def own(folder, ids):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([ids])).logits[0]


def sample(prompt, text):
    return Trajectory(Example([0], source=prompt), [0], prompt, text=text)


@pytest.mark.parametrize(("family", "pad"), [("llama", None), ("llama", 2), ("gpt2", 2), ("bloom", None)])
def test_a_decoder_is_read_where_its_own_forward_reads(tmp_path, family, pad):
    toys.save_model(tmp_path, family, kind=CLASSIFIER, num_labels=1, pad_token_id=pad)
    reward, tokenizer = load(tmp_path), make_tokenizer()
    assert reward.classifier.packed is not None
    texts = [("Hello", " you"), ("It is", " good and it is red" * 3), ("Colour:", "")]
    expected = [own(tmp_path, [*tokenizer.encode(prompt + text), 2]).item() for prompt, text in texts]
    assert reward([sample(*pair) for pair in texts]) == pytest.approx(expected, abs=1e-5)


def test_only_padding_at_the_end_is_left_out(tmp_path):
    """The template's turns end in the token that this model pads with."""
    tokenizer = make_tokenizer(template="llama3")
    pad = tokenizer.convert_tokens_to_ids("<|eot_id|>")
    toys.save_model(tmp_path, tokenizer=tokenizer, kind=CLASSIFIER, num_labels=1, pad_token_id=pad)
    ids = tokenizer.apply_chat_template([user("Hello"), assistant("yes")], return_dict=False)
    assert (ids.count(pad), ids[-1]) == (2, pad)
    assert load(tmp_path)([sample([user("Hello")], "yes")]) == pytest.approx([own(tmp_path, ids).item()], abs=1e-5)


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
