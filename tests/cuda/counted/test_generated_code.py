"""The code that Inductor really writes for a card, compiled to machine code. A count of kernels cannot see into it."""

import json
import subprocess
import sys

import pytest
import torch
import torch._inductor.compile_fx  # which installs the stand-in's compiler

from minirl.ops import tiles
from tests import real_shapes
from tests.machine_code.cubins import CARDS
from tests.stand_in import build, compiler

# Instructions for each element, by whether a kernel loops. One that does not also works out all its addresses in them.
BUDGETS = {True: 85, False: 170}


def faults(modules, folder, cards):
    """The number of kernels, and the costs of those that spill or are over the budget."""
    (folder / "modules.txt").write_text("\n".join(modules))
    command = [sys.executable, "-m", "tests.machine_code.inductor", folder / "modules.txt", *map(str, cards)]
    output = subprocess.check_output(command, cwd=build.ROOT, env=build.without_stand_in(), text=True)
    costs = [json.loads(line) for line in output.splitlines()]
    most = {loops: max((c["instructions"] for c in costs if c["loops"] == loops), default=0) for loops in BUDGETS}
    print(len(costs) // len(cards), "kernels. The most instructions, by whether they loop:", most)
    faulty = [cost for cost in costs if cost["spilled"] or cost["instructions"] > BUDGETS[cost["loops"]]]
    return len(costs) // len(cards), faulty


@pytest.mark.parametrize(
    ("override", "cards"),
    [
        pytest.param("model.precision=bf16", [89], id="full, one card"),
        pytest.param("model.precision=bf16", [80, 90], id="full, other cards", marks=pytest.mark.release),
        pytest.param("model.lora.rank=16", list(CARDS), id="lora", marks=pytest.mark.release),
    ],
)
def test_grpos_kernels_spill_nothing_are_cheap_and_need_no_cpp(assemble, tmp_path, weightless, override, cards):
    model = real_shapes.save_zeros(tmp_path / "model", "Qwen2.5-1.5B", num_hidden_layers=2)
    common = "device=cuda", f"model.name={model}", "model.compile=true", "model.activation_checkpointing=true"
    torch.compiler.reset()
    with compiler.generated_code() as modules:
        assemble("grpo", *common, override).step()
    assert not [module for module in modules if "async_compile.cpp" in module]
    kernels, found = faults(modules, tmp_path, cards)
    assert kernels > 30
    assert found == []


def test_a_softmax_that_is_repeated_for_each_column_is_caught(tmp_path, weightless):
    """It is one kernel, and moves no more bytes than it must. At 128 rows of 2,000 tokens it would double a step."""

    def merged(outputs, sums, parts):
        weights = sums[parts][:, None].expand(-1, outputs.shape[1], -1).softmax(2)
        return (outputs[parts].mT * weights).sum(2).to(outputs.dtype)

    outputs, parts = torch.zeros(30_000, 128).bfloat16().cuda(), torch.zeros(128 * 12, 16).long().cuda()
    with compiler.generated_code() as modules:
        tiles.compile_function(merged)(outputs, torch.zeros(30_000).cuda(), parts)
    kernels, found = faults(modules, tmp_path, CARDS)
    assert (kernels, len(found)) == (1, len(CARDS))
