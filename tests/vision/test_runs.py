"""Whole runs with images: every recipe, the work that they share, resuming, and the commands."""

import base64
import io
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import minirl
from minirl import InputError
from minirl.cli import main
from minirl.vision.store import Store
from tests import toys
from tests.endpoint.agents import Client, assistant, user
from tests.scripted import ScriptedGenerator
from tests.vision import tiny


@pytest.fixture
def encodings(monkeypatch):
    """The pixels of each call of an encoder, after the self-check's."""
    calls = []
    forward = transformers.Idefics3VisionTransformer.forward

    def counting(self, pixel_values, **options):
        calls.append(float(pixel_values.sum()))
        return forward(self, pixel_values, **options)

    monkeypatch.setattr(transformers.Idefics3VisionTransformer, "forward", counting)
    return calls


@pytest.mark.parametrize("recipe", [name for name in toys.RECIPES if name != "reward"])
def test_a_recipe_encodes_each_image_once_and_resumes_exactly(settings, encodings, fresh_cache, recipe):
    overrides = ["ppo.critic.mode=separate"] * (recipe == "ppo") + ["eval.samples=2"]
    whole = minirl.run(*settings(recipe, "idefics3", *overrides, out="whole"))
    models = 2 if recipe == "distill" else 1
    assert len(encodings) == len(set(encodings)) * models == 5 * models  # with the self-check's
    assert whole.metrics["grad_norm"] > 0
    minirl.run(*settings(recipe, "idefics3", *overrides, "train.steps=1"))
    toys.assert_same_run(whole, minirl.run(*settings(recipe, "idefics3", *overrides)))


def test_the_reference_tells_two_images_under_one_text_apart(settings):
    for family in "idefics3", "llava":  # the second finds the first's rows in no cache
        first, _ = toys.lines(minirl.run(*settings("dpo", family, out=family)))
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
        assert first["rewards/chosen"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("which", ["none", "projector", "all"])
@pytest.mark.slow
def test_the_image_parts_that_are_named_train_and_the_export_agrees(
    settings, model_of, tmp_path, capsys, encodings, family, rank, which
):
    overrides = f"model.train_vision={which}", f"model.lora.rank={rank}", "model.activation_checkpointing=true"
    run = minirl.run(*settings("dpo", family, *overrides))
    if family == "idefics3" and which != "all":
        assert len(encodings) <= 4 + 2  # the self-check may encode its image twice
    assert main(["export", str(run.output_dir), str(tmp_path / "out")]) == 0
    assert "after an image" in capsys.readouterr().out
    load = transformers.AutoModelForImageTextToText.from_pretrained
    before = load(model_of(family)).state_dict()
    changed = {name for name, weight in load(tmp_path / "out").state_dict().items() if not weight.equal(before[name])}
    of_images = {name for name in changed if "vis" in name or "connector" in name}
    of_projector = {name for name in of_images if "connector" in name or "merger" in name}
    assert (bool(of_projector), of_images != of_projector) == (which != "none", which == "all")


def test_an_export_has_the_runs_processor_options(settings, tmp_path):
    run = minirl.run(*settings("sft", "idefics3", "data.processor_kwargs.do_image_splitting=false"))
    assert main(["export", str(run.output_dir), str(tmp_path / "out")]) == 0
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    assert processor(text="<image>", images=[tiny.picture(0)], return_tensors="pt").pixel_values.shape[1] == 1


def test_a_run_from_a_trained_model_keeps_its_tiles(settings, trainer_for):
    whole = "data.processor_kwargs.do_image_splitting=false"
    first = minirl.run(*settings("sft", "idefics3", whole, "model.lora.rank=2", out="first")).output_dir
    chained, same = (
        trainer_for("dpo", "idefics3", each).batch(1).tokens() for each in (f"model.name={first}/policy", whole)
    )
    assert chained == same < trainer_for("dpo").batch(1).tokens()


def test_models_that_cannot_see_the_images_are_refused(settings, toy):
    with pytest.raises(InputError, match="embedding model reads text alone"):
        minirl.run(*settings("bco", "idefics3", f"bco.embedding_model={toy}/model"))


@pytest.mark.parametrize(
    ("result", "text", "count"),
    [
        ({"name": "a.png", "type": "image/png"}, "{'name': 'a.png', 'type': 'image/png'}", 0),
        ([{"type": "image", "image": "ubuntu"}], "[{'type': 'image', 'image': 'ubuntu'}]", 0),
        ({"shot": tiny.picture(0), "page": 2}, "<image>{'page': 2}", 1),
        (["See ", {"type": "image", "data": "{data}", "mimeType": "image/png"}], "See <image>", 1),
        (np.asarray(tiny.picture(0)), "<image>", 1),
    ],
)
def test_a_tools_result_is_an_image_only_if_it_holds_one(trainer_for, monkeypatch, result, text, count):
    if isinstance(result, list) and count:
        result[1]["data"] = data_url(tiny.picture(0)).partition(",")[2]
    monkeypatch.setattr(look, "result", result, raising=False)
    script = ScriptedGenerator(
        ['<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>', "Seen"], end="<|im_end|>"
    )
    overrides = f"rollout.tools=[{__name__}:look]", "rollout.max_new_tokens=300", "data.as_chat=true"
    trainer = trainer_for("grpo", "qwen3_vl", *overrides, generator=script, data=[{"prompt": "Look"}])
    trainer.step()
    answer = trainer.samples()[0]["completion"][1]
    assert (answer["content"], len(answer.get("images", []))) == (text, count)


def look() -> object:
    """Looks."""
    return look.result


def test_a_reward_model_learns_from_images_and_scores_with_them(settings, rows, capsys):
    reward = minirl.run(*settings("reward", "gemma3", out="judge")).output_dir / "reward"
    overrides = f"rewards.judge.model={reward}", "rewards.low=null"
    scores = []
    for row in rows[:2]:
        job = minirl.config.load(
            *settings("grpo", "gemma3", *overrides, "train.steps=1", out=f"run{len(scores)}", data=[row])
        )
        scores.append(minirl.api.run.train(job, generator=ScriptedGenerator(["Red"])).metrics["reward"])
    assert abs(scores[0] - scores[1]) > 1e-3
    assert "cannot read images" not in capsys.readouterr().err


def test_rewards_get_the_images(settings):
    seen = []

    def looking(prompts, images, completions):
        seen.append((prompts, images))
        return list(map(len, map(str, completions)))

    tree, _ = settings("grpo")
    minirl.run(tree, {"rewards.low.function": looking, "train.steps": 1})
    prompts, images = seen[0]
    assert [[each.size for each in own] for own in images[::3]] == [[(40, 24)], [(40, 24)], [(16, 48), (24, 24)], []]
    assert prompts[0][0]["content"] == [
        {"type": "image", "image": images[0][0]},
        {"type": "text", "text": "What is it?"},
    ]
    assert images[0][0] is images[1][0]  # it is decoded once
    assert images[0][0].tobytes() == tiny.picture(0).tobytes()


class Camera:
    def reset(self):
        self.shots = 0
        return ["Look: ", tiny.picture(0)]

    def step(self, text):
        self.shots += 1
        return tiny.picture(self.shots, (24, 40)), len(text), False


def data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def photographer(base_url, api_key):
    def showing(text, image):
        parts = [{"type": "text", "text": text}] * bool(text)
        return user([*parts, {"type": "image_url", "image_url": {"url": data_url(image)}}])

    client = Client(base_url, api_key)
    history = [showing("Look: ", tiny.picture(0))]
    for shot in 1, 2:
        history += [assistant(client.ask(history)), showing("", tiny.picture(shot, (24, 40)))]
    return len(client.ask(history))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", pytest.param("qwen3_5", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["environment", "agent"])
def test_observations_and_requests_may_hold_images(trainer_for, model_of, family, kind):
    code = f"rollout.{kind}={__name__}:{'Camera' if kind == 'environment' else 'photographer'}"
    lengths = "rollout.max_turns=3", "rollout.max_new_tokens=400", f"rollout.stop_token_ids={list(range(20, 90))}"
    trainer = trainer_for("grpo", family, code, *lengths, "data.as_chat=true", data=[{"prompt": ""}])
    collector = trainer.recipe.sampler.collector
    (group,) = collector.collect(trainer.run.data.take([0]), 2, minirl.seeds.generator(0))

    model = transformers.AutoModelForImageTextToText.from_pretrained(model_of(family), attn_implementation="eager")
    shown = [tiny.picture(0), tiny.picture(1, (24, 40)), tiny.picture(2, (24, 40))]
    inputs = tiny.own_inputs(tiny.own_processor(model_of(family)), [user([{"type": "image"}] * 3)], shown)
    for trajectory in group:
        assert (trajectory.counts["turns"], trajectory.forks) == (3, [])
        with torch.no_grad():
            expected = tiny.own_logprobs(model, inputs, trajectory.prompt + trajectory.tokens, 0.8)
        sampled = torch.tensor(trajectory.sampled)
        found = torch.tensor(trajectory.scores[:, 0])
        torch.testing.assert_close(found[sampled], expected[-len(sampled) :][sampled], rtol=0, atol=1e-3)
    assert trainer.step()["sampler_gap"] < 1e-4
    assert json.dumps(trainer.samples()).count("data:image/jpeg") == 3 * 3


@pytest.mark.with_report
@pytest.mark.slow
def test_the_commands_take_images(settings, tmp_path, capsys, monkeypatch):
    run = minirl.run(*settings("grpo", "idefics3", "data.eval_fraction=0.25", "eval.samples=1")).output_dir
    assert '<img class="thumbnail"' in (run / "report.html").read_text()
    assert main(["check", f"{run}/config.yaml", "--sample"]) == main(["eval", str(run)]) == 0
    capsys.readouterr()

    def said(*words):
        assert main(["generate", str(run), *words, "--temperature=0", "--max-new-tokens=8"]) == 0
        return capsys.readouterr().out

    assert said("What?", f"--image={tmp_path}/0.png") != said("What?", f"--image={tmp_path}/1.png") != said("What?")
    monkeypatch.setattr("sys.stdin", io.StringIO("What?\nWhy?\n"))
    assert said(f"--image={tmp_path}/0.png")
    (tmp_path / "again.jsonl").write_text(said(f"--prompts={tmp_path}/rows.jsonl"))
    assert main(["check", "sft/sentiment", f"model.name={run}/policy", f"data.path={tmp_path}/again.jsonl"]) == 0


def test_encodings_take_bounded_room(monkeypatch):
    monkeypatch.setattr("minirl.vision.store.MAX_STORED_BYTES", 100_000)
    store = Store()
    for number in range(100):
        store.put(str(number), torch.full((1000,), float(number)))
    kept = [number for number in range(100) if store.get(str(number), torch.device("cpu")) is not None]
    assert kept == list(range(kept[0], 100))
    assert 100_000 / 2 < len(kept) * 5500 < 120_000
    assert store.get("99", torch.device("cpu")).mean() == 99


@pytest.mark.slow
def test_a_run_on_text_imports_nothing_of_images(settings, rows):
    tree, _ = settings("grpo", data=rows[3:])
    code = "import minirl, json, sys; minirl.run(json.load(sys.stdin)); print(*sys.modules)"
    shown = subprocess.run(
        [sys.executable, "-c", code], input=json.dumps(tree), text=True, capture_output=True, check=True
    )
    modules = shown.stdout.split()
    assert "minirl.models.policy" in modules
    assert not [
        name for name in modules if name.startswith(("minirl.vision", "minirl.models.tower", "minirl.models.image"))
    ]


def test_an_image_that_changes_is_noticed(settings, tmp_path):
    minirl.run(*settings("sft", "idefics3", "train.steps=1"))
    Image.new("RGB", (40, 24)).save(tmp_path / "0.png")
    with pytest.raises(InputError, match=r"data\.path: not what it was"):
        minirl.run(*settings("sft"))
