"""Where images' encodings wait on disk for their next pass."""

import contextlib
import io
import shutil
import tempfile
from typing import IO, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from minirl import files

MAX_STORED_BYTES = 2**34


class Store:
    """The latest values, in two files of which the older is dropped when the newer is full.

    The files have no names, so the system frees them however the process ends.
    """

    def __init__(self) -> None:
        self._files: list[tuple[IO[bytes], dict[str, tuple[int, int]]]] = []  # with each key's offset and size
        self._limit = 0

    def get(self, key: str, device: torch.device) -> Any:
        for file, places in self._files:
            if key in places:
                offset, size = places[key]
                file.seek(offset)
                value = torch.load(io.BytesIO(file.read(size)), weights_only=False)
                return tree_map_only(Tensor, lambda x: x.to(device), value)
        return None

    def put(self, key: str, value: Any) -> None:
        data = io.BytesIO()
        torch.save(tree_map_only(Tensor, Tensor.cpu, value), data)
        with contextlib.suppress(OSError):  # what a full disk does not take is computed again
            if not self._files or self._files[-1][0].seek(0, io.SEEK_END) >= self._limit:
                self._begin_file()
            file, places = self._files[-1]
            offset = file.seek(0, io.SEEK_END)
            file.write(data.getbuffer())
            file.flush()
            places[key] = offset, data.tell()

    def _begin_file(self) -> None:
        folder = files.cache_dir("images")
        self._limit = self._limit or min(MAX_STORED_BYTES, shutil.disk_usage(folder).free // 4) // 2
        if len(self._files) == 2:
            self._files.pop(0)[0].close()
        self._files.append((tempfile.TemporaryFile(dir=folder), {}))  # noqa: SIM115

    def __del__(self) -> None:
        for file, _ in self._files:
            with contextlib.suppress(OSError):
                file.close()
