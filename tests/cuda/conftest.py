"""These run where torch sees CUDA: on a card, or on the stand-in, which tests/test_on_stand_in.py starts."""

import pytest
import torch

from tests import stand_in

collect_ignore_glob = ["*"] if not torch.cuda.is_available() else [] if stand_in.ACTIVE else ["counted"]


@pytest.fixture
def flash():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has neither flash attention nor bf16")
