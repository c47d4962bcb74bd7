"""Whether torch can use the machine's NVIDIA card, and what to install if it cannot."""

import os
import re
import subprocess
from typing import NamedTuple

import torch

from minirl.errors import InputError


class Card(NamedTuple):
    """An NVIDIA card as its driver knows it."""

    name: str
    driver: int  # the driver's major version
    capability: float  # the compute capability


def require_usable_card() -> None:
    """Refuse to go on if there is a card that torch cannot use. The CPU would take weeks."""
    if torch.cuda.is_available() and _has_kernels():
        return
    card = _first_card()
    if card is not None:
        raise InputError(
            f"device: torch {torch.__version__} cannot use this machine's {card.name} "
            f"under driver {card.driver}. {_advice(card)}. To use the CPU, set device=cpu"
        )


def _has_kernels() -> bool:
    """Return whether this build of torch has code for the card. If not, torch fails late."""
    capability = tuple(torch.cuda.get_device_capability())
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:  # the build does not say
        return True
    for kind, major, minor in targets:
        # Machine code (sm) runs on later cards of its generation, and PTX (compute) on all later.
        is_new_enough = capability >= (int(major), int(minor))
        if is_new_enough and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def _first_card() -> Card | None:
    """Return the first card, whatever torch is installed. None if there is none or it is hidden."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().lower()
    if visible in ("", "-1", "none", "nodevfiles"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.match(r"(.+), (\d+)\.[\d.]+, (\d+\.\d+)", answer)
    if found is None:
        return None
    return Card(name=found[1], driver=int(found[2]), capability=float(found[3]))


def _advice(card: Card) -> str:
    """Return what to install so that torch can use `card`."""
    if card.driver >= 580 and card.capability >= 7.5:  # CUDA 13 needs Turing or later
        build = "cu130"
    elif card.driver >= 525:  # CUDA 12, of which 12.6 lacks Blackwell
        build = "cu126" if card.capability < 10 else "cu129"
    else:
        return "Update the driver to version 580 or later"

    installed = (torch.version.cuda or "").replace(".", "")
    if build == f"cu{installed}":
        return "The build suits the card, so check CUDA_VISIBLE_DEVICES and the driver's installation"
    index = f"https://download.pytorch.org/whl/{build}"
    return f"Install a build that can: `pip install --force-reinstall torch --index-url {index}`"
