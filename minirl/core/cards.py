"""Whether torch can use this machine's NVIDIA card, and what to install if it cannot."""

import os
import re
import subprocess
from typing import NamedTuple

import torch

from minirl.core.errors import InputError


class Card(NamedTuple):
    name: str
    driver: int  # its major version
    capability: float


def _first_card() -> Card | None:
    """Return the card as its driver knows it, whatever torch is installed, unless the user has hidden it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().lower() in ("", "-1", "none", "nodevfiles"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.match(r"(.+), (\d+)\.[\d.]+, (\d+\.\d+)", answer)
    return Card(found[1], int(found[2]), float(found[3])) if found else None


def _has_kernels() -> bool:
    """Return whether this build of torch has code for the card. torch itself only warns, and fails later."""
    major, minor = torch.cuda.get_device_capability()
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs on later cards of its own generation, and PTX on all later cards.
    return not builds or any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in builds
    )


def _advice(card: Card) -> str:
    """CUDA 13 needs driver 580 and a Turing card or later. CUDA 12 needs driver 525, and 12.6 lacks Blackwell."""
    if card.driver >= 580 and card.capability >= 7.5:
        build = "cu130"
    elif card.driver >= 525:
        build = "cu126" if card.capability < 10 else "cu129"
    else:
        return "Update the driver to version 580 or later"
    if torch.version.cuda and build == f"cu{torch.version.cuda.replace('.', '')}":
        return "The build suits the card, so check CUDA_VISIBLE_DEVICES and the driver's installation"
    index = f"https://download.pytorch.org/whl/{build}"
    return f"Install a build that can: `pip install --force-reinstall torch --index-url {index}`"


def require_usable_card() -> None:
    """Refuse to go on where there is a card that torch cannot use. On the CPU, the run would take weeks."""
    if torch.cuda.is_available() and _has_kernels():
        return
    if (card := _first_card()) is not None:
        raise InputError(
            f"device: torch {torch.__version__} cannot use this machine's {card.name} under driver {card.driver}. "
            f"{_advice(card)}. To use the CPU, set device=cpu"
        )
