"""How work is done on the stand-in: on the host's view of the same bytes, or on meta tensors for its shapes alone."""

import mmap

import torch

from tests.stand_in.card import card, count, reserve

_native = torch.ops.stand_in
allocate, on_host, view_of, rebind = (getattr(_native, n).default for n in ("allocate", "on_host", "view_of", "rebind"))
LARGE = 2**16  # bytes
_NO_RESERVE = 0x4000  # mmap's flag for more than the host has


def each(function, value):
    """`value`, with `function` applied to every tensor and device in it."""
    if isinstance(value, torch.Tensor | torch.device):
        return function(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([each(function, item) for item in value])
    return {key: each(function, item) for key, item in value.items()} if isinstance(value, dict) else value


def tensors(value):
    found = []
    each(found.append, value)
    return [x for x in found if isinstance(x, torch.Tensor)]


def memory_of(tensor):
    return torch._C._storage_address(tensor)


def _to_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    return on_host(x) if x.is_cuda else x


def blank(size, dtype, shape, strides, offset=0):
    """Zeros that take no memory until they are written."""
    if size > LARGE:
        storage = torch.frombuffer(
            mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE), dtype=torch.uint8
        ).untyped_storage()
    else:
        storage = torch.UntypedStorage(size).fill_(0)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def _layout(x):
    return x.dtype, x.shape, x.stride(), x.storage_offset()


def _to_meta(x):
    if isinstance(x, torch.device):
        return torch.device("meta")
    storage = torch.UntypedStorage(x.untyped_storage().nbytes(), device="meta")
    return torch.empty(0, dtype=x.dtype, device="meta").set_(storage, x.storage_offset(), x.shape, x.stride())


_inferred = {}


def _infer(function, arguments):
    """The arguments and the result as meta tensors. Meta kernels are slow, and layers repeat their shapes."""
    key = function, repr(each(lambda x: x if isinstance(x, torch.device) else _layout(x), arguments))
    if key not in _inferred:
        args, kwargs = each(_to_meta, arguments)
        _inferred[key] = tensors((args, kwargs)), function(*args, **kwargs)
    return _inferred[key]


def _without_values(function, arguments):
    """What `function` returns, with no value computed and no argument changed."""
    metas, result = _infer(function, arguments)
    memory = {memory_of(meta): x for meta, x in zip(metas, tensors(arguments), strict=True)}
    same = {id(meta): x for meta, x in zip(metas, tensors(arguments), strict=True)}

    def made(meta):
        if id(meta) in same:
            return same[id(meta)].resize_(meta.shape) if same[id(meta)].shape != meta.shape else same[id(meta)]
        if memory_of(meta) not in memory:
            memory[memory_of(meta)] = blank(meta.untyped_storage().nbytes(), *_layout(meta))
        return view_of(memory[memory_of(meta)], meta)

    return each(made, result)


def _is_hollow(x):
    """Integers of a moderate size are tokens and indices, which must be right."""
    return x.untyped_storage().nbytes() > LARGE * (1 if x.is_floating_point() or x.dtype == torch.uint8 else 16)


def _compute(function, arguments, cheap):
    if card.graph is not None:
        return _without_values(function, arguments)
    if not card.shapes_only:
        return function(*arguments[0], **arguments[1])
    if not cheap or any(map(_is_hollow, tensors(arguments))):
        return _without_values(function, arguments)
    result = function(*arguments[0], **arguments[1])
    for x in tensors(result):  # zeros that stand for real values lead to 0 / 0
        if x.is_floating_point() and not _is_hollow(x):
            x.nan_to_num_(0, 0, 0)
    return result


def launch(*args, **options):
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowAutograd(), torch._C._DisableTorchDispatch():
        return _launch(*args, **options)


def _launch(name, function, args, kwargs, cost, *, cheap=True):
    """Run `function` on the device. `cost` is given the new tensors. Only `cheap` work is done under `shapes_only`."""
    inputs, arguments = tensors((args, kwargs)), each(_to_host, (args, kwargs))
    pairs = list(zip(inputs, tensors(arguments), strict=True))
    owners, same = {memory_of(host): x for x, host in pairs}, {id(host): x for x, host in pairs}
    new, resized = [], []
    result = _compute(function, arguments, cheap)

    def to_device(host):
        if id(host) in same:
            x = same[id(host)]
            if x.is_cuda and (x.shape != host.shape or x.data_ptr() != host.data_ptr()):
                rebind(x, host)
                resized.append(x)
            return x
        if memory_of(host) not in owners:
            reserve(host.untyped_storage().nbytes())
            new.append(owners.setdefault(memory_of(host), allocate(host, True)))
        return view_of(owners[memory_of(host)], host)

    outputs = each(to_device, result)
    spent = cost(new)
    reserve(spent.scratch)
    if card.graph is not None:
        card.graph.record(name, function, arguments, result, inputs, new + resized, spent)
        return outputs
    if spent.launches:
        count(name, spent, spent.launches)
    return outputs
