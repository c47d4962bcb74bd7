"""A faster layer is used only if it gives the module's own values and gradients."""

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from minirl.models import fast_layers
from minirl.ops import cpu
from tests import toys


def replaced(model):
    return {type(module).__name__ for module in fast_layers.use_fast_layers(model, "toy", gradients=True)}


@pytest.mark.parametrize(
    ("family", "fast", "kept"),
    [
        ("llama", {"LlamaRMSNorm", "LlamaMLP", "Linear", "Embedding"}, set()),
        ("qwen3", {"Qwen3RMSNorm", "Qwen3MLP"}, set()),
        ("gemma2", set(), {"Gemma2RMSNorm", "Gemma2MLP"}),  # 1 + weight, and GELU
        ("phi3", {"Phi3RMSNorm"}, {"Phi3MLP"}),
        ("gpt2", {"Conv1D", "NewGELUActivation"}, {"LayerNorm"}),
    ],
)
def test_the_modules_that_get_one_are_left_untouched_by_the_proof(family, fast, kept, capsys):
    model = toys.make_model(family)
    before, generator = {name: p.clone() for name, p in model.named_parameters()}, torch.get_rng_state()
    changed = replaced(model)
    assert fast <= changed
    assert kept <= {type(module).__name__ for module in model.modules()} - changed
    assert not capsys.readouterr().err
    assert all(torch.equal(p, before[name]) and p.grad is None for name, p in model.named_parameters())
    assert torch.equal(generator, torch.get_rng_state())


def silu(x):
    return torch.nn.functional.silu(x)


def lost_in_place(weight):
    """A buffer that is not the weight's gradient."""
    return torch.zeros_like(weight) if hasattr(weight, "minirl_accumulates_in_place") else None


PLANTED = {
    "values": (fast_layers, "swiglu", lambda gate, up: gate.relu() * up, "LlamaMLP", "values"),
    "slightly": (fast_layers, "swiglu", lambda gate, up: 1.001 * silu(gate) * up, "LlamaMLP", "values"),
    "gradient": (fast_layers, "swiglu", lambda gate, up: silu(gate) * up.detach(), "LlamaMLP", "gradients"),
    "without gradients": (
        *(fast_layers, "swiglu", lambda gate, up: silu(gate) * up if torch.is_grad_enabled() else up),
        *("LlamaMLP", "values"),
    ),
    "epsilon": (fast_layers, "rms_norm", lambda x, w, eps: cpu.rms_norm(x, w, 2 * eps), "LlamaRMSNorm", "values"),
    "weight": (fast_layers, "rms_norm", lambda x, w, eps: cpu.rms_norm(x, w * w, eps), "LlamaRMSNorm", "values"),
    "in place": (cpu, "grad_buffer", lost_in_place, "Embedding", "gradients"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_wrong_one_is_refused_and_the_results_are_right(load, toy, monkeypatch, capsys, fault):
    module, name, wrong, refused, what = PLANTED[fault]
    monkeypatch.setattr(module, name, wrong)
    policy = load(toy / "model")
    assert f"using its own {refused}, because it gets other {what} from the faster one" in capsys.readouterr().err
    of_that_class = [each for each in policy.model.modules() if type(each).__name__ == refused]
    assert of_that_class
    assert not any("forward" in vars(each) for each in of_that_class)

    stock = transformers.AutoModelForCausalLM.from_pretrained(toy / "model")
    batch = toys.random_batch()
    ours = policy.logprobs(batch)
    own = toys.own_logprobs(stock, batch)
    torch.testing.assert_close(ours, own, rtol=0, atol=5e-5)
    with cpu.accumulating_in_place(policy.model.parameters()):
        ours.mean().backward()
    own.mean().backward()
    gradients = [[weight.grad for weight in model.parameters()] for model in (policy.model, stock)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_module_that_only_looks_like_a_known_one_keeps_its_own_forward():
    class ClampedMLP(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=self.limit)) * self.up_proj(x))

    class CenteredRMSNorm(LlamaRMSNorm):
        def forward(self, hidden_states):
            return super().forward(hidden_states - hidden_states.mean(-1, keepdim=True))

    model = toys.make_model()
    for layer, limit in zip(model.model.layers, (7.0, torch.inf), strict=True):
        layer.mlp.__class__, layer.mlp.limit, layer.input_layernorm.__class__ = ClampedMLP, limit, CenteredRMSNorm
    assert "CenteredRMSNorm" not in replaced(model)
    assert ["forward" in vars(layer.mlp) for layer in model.model.layers] == [False, True]
