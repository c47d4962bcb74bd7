"""Makes this process's torch believe in the stand-in, and takes its network away."""

import contextlib
import importlib.abc
import importlib.util
import ipaddress
import sys
from types import SimpleNamespace

import torch

from tests.stand_in import graphs, kernels, operators
from tests.stand_in.card import allocated, card, native, peak, sync
from tests.stand_in.launching import allocate, blank, on_host

_Generator = torch.Generator


class NetworkUse(BaseException):
    """No Exception, which a library would take for an outage and hide."""


def _refuse_network(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    with contextlib.suppress(ValueError):
        if host in (None, "localhost") or ipaddress.ip_address(host).is_loopback:
            return
    raise NetworkUse(f"the stand-in has no network, and {host} was asked for")


class _IsGenerator(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _Generator)


class Generator(metaclass=_IsGenerator):
    def __new__(cls, device="cpu"):
        generator = _Generator()
        if torch.device(device).type == "cuda":
            operators.device_generators[generator._cdata] = generator
        return generator


def _properties(device=None):
    major, minor = card.capability
    sizes = {
        "multi_processor_count": card.processors,
        "regs_per_multiprocessor": 65536,
        "max_threads_per_multi_processor": 1536,
    }
    sizes |= {"warp_size": 32, "max_threads_per_block": 1024, "L2_cache_size": 2**26, "gcnArchName": "stand-in"}
    sizes |= {"memory_clock_rate": 10_501_000, "memory_bus_width": 384}
    return SimpleNamespace(name="stand-in", major=major, minor=minor, total_memory=int(card.memory), **sizes)


def _empty_cache():
    if card.graph is not None:
        card.graph.invalidate("empty_cache")


def _clone_storage(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _patch_api():
    def constant(value):
        return lambda *args, **kwargs: value

    cuda = {
        "is_available": constant(True),
        "is_initialized": constant(True),
        "device_count": constant(1),
        "current_device": constant(0),
        "_exchange_device": constant(0),
        "_maybe_exchange_device": constant(0),
        "get_rng_state": constant(torch.zeros(16, dtype=torch.uint8)),
        "stream": constant(contextlib.nullcontext()),
        "get_device_properties": _properties,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card.capability >= (8, 0),
        "mem_get_info": lambda device=None: (int(card.memory) - allocated.value, int(card.memory)),
        "memory_allocated": lambda device=None: allocated.value,
        "memory_reserved": lambda device=None: allocated.value,
        "max_memory_allocated": lambda device=None: peak.value,
        "reset_peak_memory_stats": lambda device=None: setattr(peak, "value", allocated.value),
        "set_per_process_memory_fraction": lambda fraction, device=None: setattr(card, "fraction", fraction),
        "set_sync_debug_mode": lambda mode: setattr(card, "refuses_sync", mode in (2, "error")),
        "get_sync_debug_mode": lambda: 2 * card.refuses_sync,
        "is_current_stream_capturing": lambda: card.graph is not None,
        "empty_cache": _empty_cache,
        "synchronize": lambda device=None: sync("synchronize"),
        "Stream": graphs.Stream,
        "current_stream": constant(graphs.Stream()),
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90"],
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
    }
    ignored = "_lazy_init set_device manual_seed manual_seed_all set_rng_state set_stream"
    vars(torch.cuda).update(cuda | {name: constant(None) for name in ignored.split()})
    vars(torch.accelerator).update(
        is_available=constant(True),
        current_accelerator=constant(torch.device("cuda")),
        current_device_index=constant(0),
        current_stream=constant(torch.Stream("cuda:0")),
        synchronize=lambda device=None: sync("synchronize"),
    )
    torch.optim.Optimizer._accelerator_graph_capture_health_check = constant(None)
    torch.Generator, torch.Tensor.pin_memory, torch.UntypedStorage.clone = Generator, operators.pin, _clone_storage


def _patch_bitsandbytes(module):
    def paged(*shape, dtype, device):
        """Managed memory, which makes way for everything else and so counts for nothing."""
        meta = torch.empty(shape, dtype=dtype, device="meta")
        buffer = allocate(blank(meta.nbytes, dtype, meta.shape, meta.stride()), False)
        buffer.is_paged = True
        return buffer

    module.functional.get_paged = paged
    module.functional.prefetch_tensor = lambda tensor, to_cpu=False: None
    module.functional.fill = lambda tensor, value: card.shapes_only or on_host(tensor).fill_(value)
    operators.install("bitsandbytes")


def _patch_transformers(module):
    module.is_triton_available = lambda: False  # TRL would launch Triton kernels, which need a driver


def _patch_inductor(module):
    from tests.stand_in import compiler

    compiler.install()


def _patch_triton(module):
    from tests.stand_in import triton_kernels

    triton_kernels.install()


class _OnImport(importlib.abc.MetaPathFinder):
    """Patches a module once it is imported, since importing them all would take seconds in every process."""

    def __init__(self, patches):
        self.patches = patches

    def find_spec(self, name, path, target=None):
        if (patch := self.patches.pop(name, None)) is None:
            return None
        spec = importlib.util.find_spec(name)
        self.patches[name] = patch
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), patch(module))
        return spec


def install():
    native.install_guard()
    torch.autograd.set_multithreading_enabled(False)
    torch._C._set_only_lift_cpu_tensors(True)
    _patch_api()
    kernels.install()
    operators.install("aten")
    sys.modules["bitsandbytes.backends.cuda"] = SimpleNamespace(ops=None)  # its kernels need its CUDA library
    patches = {"bitsandbytes": _patch_bitsandbytes, "torch._inductor.compile_fx": _patch_inductor}
    patches |= {"transformers.utils.import_utils": _patch_transformers, "minirl.ops.cuda": _patch_triton}
    sys.meta_path.insert(0, _OnImport(patches))
    sys.addaudithook(_refuse_network)
