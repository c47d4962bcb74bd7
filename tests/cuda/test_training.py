import contextlib
import copy
import json
from itertools import product

import pytest
import torch

from minirl import ops
from minirl.config.settings import LoraSettings
from minirl.data.batch import Batch
from minirl.models import fast_layers, lora, packing
from minirl.models.policy import Policy
from tests import toys
from tests.cuda.agreement import assert_agrees, assert_resumed
from tests.cuda.selection import cases


def distance(ours, exact):
    return float((ours.cpu().double() - exact).norm() / exact.norm())


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).cpu().double()


@pytest.mark.parametrize("recipe", cases(toys.RECIPES, in_ci=["ppo", "kto", "bco", "distill"]))
def test_float32_gives_the_cpus_curve_and_says_why_it_has_no_flash_attention(train, recipe, capsys):
    toys.assert_same_curve(train(recipe, "device=cuda", "model.precision=fp32"), train(recipe, out="cpu"))
    assert "because it runs in float32, and flash attention needs half precision" in capsys.readouterr().err


@pytest.mark.usefixtures("flash", "same_rollouts")
@pytest.mark.parametrize(
    ("recipe", "precision"),
    cases(
        product(["ppo", "dpo", "grpo", "reward", "distill"], ["auto", "bf16", "fp16-mixed"]),
        in_ci=[("ppo", "auto"), ("grpo", "fp16-mixed"), ("reward", "bf16")],
    ),
)
def test_half_precision_takes_the_fast_paths_agrees_with_the_cpu_and_resumes(train, recipe, precision, capsys, refused):
    on_cuda = "device=cuda", f"model.precision={precision}", "optimizer.lr=1e-4"
    straight = train(recipe, *on_cuda, out="straight")
    said = capsys.readouterr().err
    assert refused == []
    assert "packed rows with flash attention" in said
    assert "because model.compile is false" in said
    assert ("sampling by CUDA graph with Triton kernels" in said) == (recipe in toys.SAMPLING)
    assert_agrees(straight, train(recipe, "optimizer.lr=1e-4", out="cpu"))
    train(recipe, *on_cuda, "train.steps=1")
    assert_resumed(train(recipe, *on_cuda), straight)


@pytest.mark.usefixtures("flash")
@pytest.mark.parametrize("precision", cases(["fp32", "auto"], in_ci=["fp32"]))
def test_episodes_go_on_from_the_cache_under_a_graph(train, precision, capsys):
    episodes = "data.as_chat=true", "rollout.environment=tests.rollout.worlds:Counting", "rollout.max_new_tokens=60"
    metrics = train("ppo", "device=cuda", f"model.precision={precision}", "train.steps=1", *episodes).metrics
    assert "sampling by CUDA graph" in capsys.readouterr().err
    assert metrics["turns"] > 1
    assert metrics["sampler_gap"] < (1e-4 if precision == "fp32" else 0.05)


@pytest.mark.usefixtures("flash")
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, packing.FlashPacked) for family in ("llama", "qwen3", "mistral", "gemma3_text", "gpt2")),
        ("gemma2", packing.Packed),
        ("lfm2", packing.Padded),
    ],
)
def test_a_family_matches_its_own_forward_on_the_cpu(family, layout):
    stock, batch = toys.make_model(family), toys.random_batch()
    model = copy.deepcopy(stock).cuda()
    stock.set_attn_implementation("eager")
    policy = Policy(model, None, "toy", lambda: torch.autocast("cuda", torch.float16))
    assert policy.layout is layout
    ours, own = policy.logprobs(Batch(batch.examples, "cuda")), toys.own_logprobs(stock, batch)
    torch.testing.assert_close(ours.cpu(), own, rtol=0, atol=0.03)
    ours.sum().backward()
    own.sum().backward()
    assert distance(gradient(model), gradient(stock)) < 0.02


@pytest.mark.usefixtures("flash")
def test_flash_attention_with_a_wrong_backward_is_not_used(monkeypatch, capsys):
    attend = packing.FlashPacked.attend
    monkeypatch.setattr(packing.FlashPacked, "attend", lambda self, q, k, v, o: attend(self, q, k, v.detach(), o))
    policy = Policy(toys.make_model().cuda().bfloat16(), None, "toy", contextlib.nullcontext)
    assert policy.layout is packing.Packed
    assert "gets other gradients from flash attention" in capsys.readouterr().err


@pytest.mark.usefixtures("flash")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("tokens", "vocab"), [(5, 131), (6000, 5003)])
def test_the_head_does_not_round_large_logits(dtype, tokens, vocab):
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(tokens, 16), torch.randn(vocab, 16) / 4, torch.randint(vocab, (tokens,))
    hidden[:, 0], weight[:, 0] = 32, 32  # 1,024 more on every logit
    exact = [x.to(dtype).double().requires_grad_() for x in (hidden, weight)]
    inputs = [x.to("cuda", dtype).requires_grad_() for x in (hidden, weight)]
    ours = ops.linear_logprobs(*inputs, targets.cuda())
    expected = (exact[0] @ exact[1].T).log_softmax(-1)[range(tokens), targets]
    torch.testing.assert_close(ours.cpu().double(), expected, rtol=0, atol=2e-3)
    (ours.sum().cpu() + expected.sum()).backward()
    for x, reference in zip(inputs, exact, strict=True):
        assert distance(x.grad[:, 1:], reference.grad[:, 1:]) < 0.01


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_adapters_give_pefts_values_and_gradients(family, dtype):
    stock = toys.make_model(family)
    lora.add(stock, LoraSettings(rank=4, alpha=12), lora.text_layers(stock, []))
    for name, weight in stock.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    model, ids = copy.deepcopy(stock).cuda(), torch.arange(20)[None]
    for weight in model.parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.to(dtype)
    assert any(
        "lora" in type(module).__module__ for module in fast_layers.use_fast_layers(model, "toy", gradients=True)
    )
    ours, own = model(ids.cuda()).logits, stock(ids).logits
    (ours[..., 0].sum().cpu() + own[..., 0].sum()).backward()
    tolerance = 1e-4 if dtype == torch.float32 else 0.01
    assert max(distance(ours.detach(), own.detach()), distance(gradient(model), gradient(stock))) < tolerance
    for each in model, stock:
        lora.switch_off(each)
    assert distance(model(ids.cuda()).logits.detach(), stock(ids).logits.detach()) < tolerance


def test_an_overflow_in_fp16_lowers_the_scale_and_loses_no_update(train):
    run = train("dpo", "device=cuda", "model.precision=fp16-mixed", "dpo.beta=30", "train.steps=1")
    assert run.metrics["loss_scale"] < 2**16
    assert_agrees(run, train("dpo", "dpo.beta=30", "train.steps=1", out="cpu"))
    state = json.loads((run.output_dir / "checkpoints/step-000001/state.json").read_text())
    assert state["loss_scale"] == {"value": run.metrics["loss_scale"], "clean_updates": 1}


@pytest.mark.usefixtures("flash")
@pytest.mark.parametrize(("first", "then"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_run_moves_between_devices(train, first, then):
    train("dpo", f"device={first}", "optimizer.lr=1e-4", "train.steps=1")
    assert_agrees(train("dpo", f"device={then}", "optimizer.lr=1e-4"), train("dpo", "optimizer.lr=1e-4", out="cpu"))
