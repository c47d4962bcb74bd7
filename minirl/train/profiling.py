"""torch.profiler over the steps that the config names."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from minirl import console
from minirl.config.settings import ProfileSettings


@contextlib.contextmanager
def profiled(settings: ProfileSettings, nth: int, step: int, folder: Path, is_main: bool) -> Iterator[None]:
    """Around `step`, the `nth` since this start. Each recorded step gets a Chrome trace and a table."""
    if not is_main or not settings.skip < nth <= settings.skip + settings.steps:
        yield
        return
    cuda = torch.cuda.is_initialized()
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * cuda]
    with torch.profiler.profile(activities=activities, profile_memory=settings.memory, acc_events=True) as profile:
        yield
    path = folder / "profile" / f"step-{step:06d}"
    path.parent.mkdir(exist_ok=True)
    profile.export_chrome_trace(f"{path}.json")
    order = "self_device_time_total" if cuda else "self_cpu_time_total"
    path.with_suffix(".txt").write_text(profile.key_averages().table(sort_by=order, row_limit=40))
    console.note(f"profile: {path}.txt, and {path}.json for Perfetto")
