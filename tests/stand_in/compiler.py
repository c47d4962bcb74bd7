"""torch.compile on the stand-in: the real tracer, partitioner and Inductor's plan for CUDA, whose code is never run.

The plan gives a graph's kernels, their traffic and their buffers. Its values come from running the graph on the host.
"""

import contextlib
import copy
import functools
from types import SimpleNamespace
from unittest import mock

import sympy
import torch
from torch._inductor import compile_fx, config, ir, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from tests.stand_in.card import counters
from tests.stand_in.costs import Cost
from tests.stand_in.launching import launch, tensors

_listeners = []


class _Runner(torch.fx.Interpreter):
    """Runs a graph on its inputs' device, in place of the one that it was traced for."""

    def __call__(self, *args):
        self.device = tensors(args)[0].device
        return self.run(*args)

    def call_function(self, target, args, kwargs):
        return target(*args, **kwargs | ({"device": self.device} if "device" in kwargs else {}))


def _plan(module, inputs, backward, inference):
    """The number of kernels, and for each the bytes it moves and the bytes of temporary buffers alive beside it."""
    module = copy.deepcopy(module)
    fake = torch._guards.detect_fake_mode(inputs)
    with V.set_fake_mode(fake), DebugContext():
        compile_fx.view_to_reshape(module)
        compile_fx.fake_tensor_prop(module, inputs)
        compile_fx.record_original_output_strides(module)
        compile_fx._recursive_post_grad_passes(module, is_inference=inference)
        graph = GraphLowering(module, inputs, fake.shape_env, is_backward=backward, is_inference=inference)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            graph.init_wrapper_code()
            graph._update_scheduler()
            plan = _measure(graph)
            for modules in _listeners:
                graph.wrapper_code.push_codegened_graph(graph)
                graph.scheduler.codegen()
                modules.append(graph.wrapper_code.generate(graph.is_inference)[0].value)
            return plan


@contextlib.contextmanager
def generated_code():
    """Gives a list of the Python modules that Inductor writes for the card meanwhile, with their kernels' source."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 89, 32)))
    _listeners.append(modules := [])
    try:
        yield modules
    finally:
        _listeners.pop()


def _measure(graph):
    nodes, results = graph.scheduler.nodes, set(graph.get_output_names())
    reads = [{d.name for d in node.read_writes.reads} - node.get_buffer_names() for node in nodes]
    last_read = {name: i for i, names in enumerate(reads) for name in names}
    kernels, traffic, alive, scratch = 0, sympy.S.Zero, {}, []

    def sized(name):
        buffer = graph.try_get_buffer(name)
        if buffer is None or not buffer.has_tensor_output():  # a kernel with several results
            parts = [user.node.node for user in graph.scheduler.name_to_buf[name].users if hasattr(user.node, "node")]
            return sum(sympy.prod(p.get_size()) * p.get_dtype().itemsize for p in parts if p.has_tensor_output())
        return graph.get_numel(name) * graph.get_dtype(name).itemsize

    for i, node in enumerate(nodes):
        written = [name for name in node.get_buffer_names() if name in results or name in last_read]
        if not isinstance(node, scheduler.NopKernelSchedulerNode) and not isinstance(node.node, ir.MultiOutput):
            kernels += 1
            traffic += sum(map(sized, [*reads[i], *written]))
        alive |= {
            name: sized(name) for name in written if name not in results and graph.get_buffer(name).has_tensor_output()
        }
        scratch.append(sympy.sympify(sum(alive.values())))
        alive = {name: size for name, size in alive.items() if last_read[name] > i}
    return kernels, traffic, scratch


def _flops(module):
    products = torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm
    total = sympy.S.Zero
    for node in module.graph.nodes:
        if getattr(node.target, "overloadpacket", None) in products:
            left = node.args[node.target.overloadpacket is torch.ops.aten.addmm].meta["val"]
            total += sympy.sympify(2 * left.numel() * node.meta["val"].shape[-1])
        elif "gemm_4bit" in str(node.target):
            total += sympy.sympify(2 * node.args[0].meta["val"].numel() * node.meta["val"].shape[-1])
    return total


def _compile(module, inputs, *, is_backward=False, is_inference=False, **_):
    for counts in counters:
        counts.compilations += 1
    runner = _Runner(module)
    places = {
        i: x.node.expr
        for i, x in enumerate(n.meta.get("val") for n in module.graph.find_nodes(op="placeholder"))
        if isinstance(x, torch.SymInt)
    }
    plan = _plan(module, inputs, is_backward, is_inference)

    @functools.cache
    def cost(*sizes):
        (kernels, traffic, scratch), known = plan, dict(zip(places.values(), map(sympy.Integer, sizes), strict=True))
        traffic, flops, *scratch = (int(x.xreplace(known)) for x in (traffic, _flops(module), *scratch))
        return Cost(kernels, traffic, flops, max(scratch, default=0))

    def run(args):
        given = tuple(args)
        args.clear()
        if not any(x.is_cuda for x in tensors(given)):
            return runner(*given)
        return launch("compiled", runner, given, {}, lambda new: cost(*(given[i] for i in places)), cheap=False)

    run._boxed_call = True
    return run


def install():
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    config.shape_padding, config.compile_threads = False, 1  # padding is chosen by timing
    mock.patch.object(scheduler, "has_triton", lambda: True).start()
    compile_fx.compile_fx = functools.partial(compile_fx.compile_fx, inner_compile=_compile)
