"""What the kernels really load and store in Triton's interpreter, against what they must and what is counted."""

import pytest
import torch

from minirl.models.attention import AttentionOptions
from minirl.ops.cuda import bf16_updates, token_draw
from tests.cuda.kernel_cases import Case, Step
from tests.stand_in import interpreter
from tests.stand_in.card import counting
from tests.stand_in.graphs import FreedMemory
from tests.stand_in.triton_kernels import KERNELS

pytestmark = pytest.mark.usefixtures("interpreted")


def case(groups, window=None):
    return Case(12, 2, 128, 128, torch.bfloat16, AttentionOptions(None, window, None, None), groups, padding=1)


def assert_counted(work):
    """The count leaves out only the small tables."""
    interpreter.read.clear()
    interpreter.written.clear()
    with counting() as counts:
        work()
    moved = interpreter.read.total() + interpreter.written.total()
    assert sum(counts.traffic[name] for name in KERNELS) == pytest.approx(moved, rel=0.02)


@pytest.mark.parametrize(("window", "own", "shared"), [(None, 700 + 8 * 20, 300), (51, 50 + 8 * 20, 30)])
def test_attention_reads_each_token_that_is_seen_once_and_no_other(window, own, shared):
    step = Step(case([(0, [700]), (300, [20] * 8)], window))
    assert_counted(step.take)
    for pool, tokens in (step.cache.own, own), (step.cache.shared, shared):
        assert [interpreter.read[x.data_ptr()] for x in pool.layers[0]] == [tokens * 2 * 128 * 2] * 2


def test_long_rows_are_split_when_they_are_few():
    def spans(rows):
        return int(Step(case([(0, [2000] * rows)])).layout._spans[0][0, 0]) / rows

    assert (spans(1), spans(16)) == (8, 1)


def test_a_kernel_that_is_given_a_freed_cache_is_caught():
    step = Step(case([(0, [20])]))
    step.cache.own.layers[0].clear()
    with pytest.raises(FreedMemory):
        step.take()


@pytest.mark.parametrize("settings", [(1, 0, 1, 0), (1, 5, 0.9, 0), (1, 0, 1, 10)])
def test_drawing(settings):
    arguments = torch.randn(1, 8192), torch.rand(1), torch.tensor(settings).float(), torch.zeros(9000)
    assert_counted(lambda: token_draw.draw(*(x.cuda() for x in arguments)))


def test_updates():
    tensors, options = [torch.ones(3000).bfloat16().cuda() for _ in range(4)], {"betas": (0.9, 0.9), "weight_decay": 0}
    assert_counted(lambda: bf16_updates.adamw(*tensors, step=1, lr=1, eps=1, grad_scale=1, seed=0, **options))
    assert interpreter.read.total() + interpreter.written.total() == 14 * 3000
    assert_counted(lambda: bf16_updates.round_into(*tensors[:3], seed=0))
