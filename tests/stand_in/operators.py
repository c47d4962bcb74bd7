"""A CUDA kernel for every operator, which refuses what a card refuses and then runs the CPU's."""

import functools
import warnings

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.stand_in import costs
from tests.stand_in.card import card, queue, sync
from tests.stand_in.launching import LARGE, blank, launch, memory_of, on_host, tensors

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ALSO = "aten::copy_", "aten::convolution", "aten::convolution_backward", "aten::_grouped_mm"
# Their result is a Python value, or has a shape that depends on values.
_WAIT = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "bincount"}
_INDEXING = {"index", "_index_put_impl_"}
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm"}
_libraries = {}
pinned = {}
device_generators = {}


def pin(tensor):
    if tensor.is_cuda:
        raise RuntimeError("cannot pin a tensor that is on the device: only dense CPU tensors can be pinned")
    tensor = tensor.clone()
    pinned[memory_of(tensor)] = StorageWeakRef(tensor.untyped_storage())  # which keeps the address from being reused
    return tensor


def _check_copy(destination, source, non_blocking=False):
    if destination.is_cuda != source.is_cuda and not (non_blocking and memory_of(source) in pinned):
        sync("a copy to the device" if destination.is_cuda else "a copy to the host")


def _copy_later(destination, source):
    """A copy to pinned memory arrives when the host waits for it. Until then, that holds nothing of use."""
    queue.work += 1
    queue.copies.append((queue.work, destination, on_host(source).clone()))
    return destination.fill_(torch.nan if destination.is_floating_point() else -1)


def _check(op, name, args, kwargs):
    on_the_host = [x for x in tensors((args, kwargs)) if not x.is_cuda and x.dim()]
    if name == "copy_":
        return _check_copy(*args)
    if name in _INDEXING and args[0].is_cuda:
        indices = tensors(args[1])
        if any(not x.is_cuda or x.dtype == torch.bool for x in indices):
            sync("indexing by a mask or from the host")
        on_the_host = [x for x in on_the_host if not any(x is index for index in indices)]
    if on_the_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found cuda:0 and cpu")
    if name in _WAIT or (op is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        sync(name)
    generator = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch._C.Generator)), None)
    if generator is not None and generator._cdata not in device_generators:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if generator is not None and card.graph is not None:
        card.graph.invalidate("a generator that the graph does not know")
    return None


@functools.cache
def _blank(op):
    def make(*args, **kwargs):
        meta = op(*args, **kwargs | {"device": torch.device("meta")})
        if kwargs["device"].type == "meta" or meta.untyped_storage().nbytes() <= LARGE:
            return op(*args, **kwargs).zero_()
        return blank(meta.untyped_storage().nbytes(), meta.dtype, meta.shape, meta.stride())

    return make


@functools.cache
def _in_float32(op, in_place):
    """A half-precision product, summed in float32 and rounded once. Many CPUs are tens of times slower in half."""

    def product(*args, out=None, **kwargs):
        wide = [x.float() for x in args]
        result = op(*wide, **kwargs) if out is None else op(*wide, **kwargs, out=wide[0].new_empty(0))
        out = args[0] if in_place else out
        return result.to(args[0].dtype) if out is None else out.resize_(result.shape).copy_(result)

    return product


@functools.cache
def _resolve(qualified):
    """The operator, its short name, the arguments that it writes to, and the places of those that are tensors."""
    namespace, name, overload = qualified.replace("::", ".").split(".") + ["default"] * ("." not in qualified)
    op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    arguments = list(enumerate(op._schema.arguments))
    written = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
    return op, name, written, [i for i, a in arguments if isinstance(a.type, torch.TensorType) and not a.kwarg_only]


def _kernel(qualified, *args, **kwargs):
    op, name, written, places = _resolve(qualified)
    if op.is_view or name == "set_":  # these touch no bytes
        return op.redispatch(_CPU, *args, **kwargs)
    if any(not isinstance(args[i], torch.Tensor | None) for i in places):
        op = op.overloadpacket  # Python was handed a number for a tensor, which another overload takes
    if name == "copy_" and args[2:] == (True,) and memory_of(args[0]) in pinned and card.graph is None:
        return _copy_later(*args[:2])
    _check(op, name, args, kwargs)
    if name in ("_softmax", "_log_softmax") and args[2]:  # only CUDA's kernels change the precision
        return op(args[0].float(), args[1], False, **kwargs)
    if name.endswith("softmax_backward_data") and args[0].dtype != args[3]:
        return op(*args[:3], args[0].dtype).to(args[3])
    if name == "histc" and not args[0].is_floating_point():  # only CUDA's kernel takes integers
        return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if name in ("_local_scalar_dense", "equal"):
        return op(*map(on_host, args))
    if card.shapes_only and name in ("empty", "empty_strided") and card.graph is None:
        return launch(name, _blank(op), args, kwargs, lambda new: costs.Cost())
    inputs = tensors((args, kwargs))
    mutated = tensors([args[i] if i < len(args) else kwargs.get(key) for i, key in written])
    if name in _PRODUCTS and {getattr(x, "dtype", None) for x in args} in ({torch.bfloat16}, {torch.float16}):
        op = _in_float32(op, name.endswith("_"))
    # A cache that grows is a small tensor's rows, taken gigabytes' worth of times.
    grows = name == "index_select" and args[0].is_floating_point() and len(args[2]) > args[0].shape[args[1]]
    return launch(name, op, args, kwargs, lambda new: costs.of_operation(name, inputs, mutated, new), cheap=not grows)


def register(qualified, function, key):
    namespace, name = qualified.split("::")
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a CUDA build has kernels of its own, and says that they are replaced
        _libraries[namespace].impl(name, function, key, allow_override=True)


def install(namespace):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        composite = has(name, "CompositeImplicitAutograd") and not has(name, "CUDA") and name != "aten::_fused_rms_norm"
        if not name.startswith(f"{namespace}::") or composite:
            continue
        if namespace != "aten" or has(name, "CPU") or has(name, "CUDA") or name in _ALSO or "::_foreach_" in name:
            register(name, functools.partial(_kernel, name), "CUDA")
