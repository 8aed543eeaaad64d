"""Records a forward pass as a graph."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from .._running import (
    Example,
    arguments,
    backward_graph,
    model_kept,
    plain_name,
    random_state_kept,
    results_in,
    tensors_in,
)
from .graph import Trace
from .keeper import WeightKeeper
from .recorder import Recorder


def _set_mode(model: nn.Module, training: bool, undo: ExitStack) -> None:
    """Some adapters merge their weights in `eval`."""
    with WeightKeeper(model.parameters(), undo):
        model.train(training)


@contextmanager
def _hooked(modules: dict[str, nn.Module], recorder: Recorder) -> Iterator[None]:
    """After each module's own hooks. PyTorch's handles would cost as much as the forward pass."""
    own = {n: each for n, each in modules.items() if not isinstance(each, torch.jit.ScriptModule)}
    key = -id(recorder)
    try:
        for name, module in own.items():
            module._forward_pre_hooks[key] = partial(recorder.enter, name)
            module._forward_hooks[key] = partial(recorder.leave, name)
        yield
    finally:
        for module in own.values():
            module._forward_pre_hooks.pop(key, None)
            module._forward_hooks.pop(key, None)


def _cut_off(parameters: dict[str, nn.Parameter], results: list[Tensor]) -> set[str] | None:
    graph = backward_graph(results)
    if any("CheckpointFunction" in node.name() for node in graph):  # It hides its parameters.
        return None
    reached = {id(node.variable) for node in graph if hasattr(node, "variable")}
    return {name for name, p in parameters.items() if p.requires_grad and id(p) not in reached}


def trace(
    model: nn.Module, example: Example, training: bool = False, gradients: bool = False
) -> Trace:
    try:
        return _trace(model, example, training, gradients, saves_nothing=gradients)
    except NotImplementedError:  # On the CPU, flex_attention has no backward pass.
        return _trace(model, example, training, with_gradients=False)
    except RuntimeError as error:
        if "saved_tensors_hooks" not in str(error):
            raise
    # Selective checkpointing refuses the hooks in torch 2.16, and itself saves little.
    return _trace(model, example, training, gradients)


def _trace(
    model: nn.Module,
    example: Example,
    training: bool,
    with_gradients: bool,
    saves_nothing: bool = False,
) -> Trace:
    with model_kept(model), random_state_kept(0), ExitStack() as stack:
        args, kwargs = arguments(example)
        _set_mode(model, training, stack)
        recorder = Recorder(model, stack, with_gradients)
        recorder.add_example(list(tensors_in((args, kwargs))))
        modules = dict(model.named_modules())
        stack.enter_context(_hooked(modules, recorder))
        # The fast path runs a whole layer as one operation.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if saves_nothing:
            stack.enter_context(saved_tensors_hooks(lambda _: None, lambda _: Tensor()))
        with torch.set_grad_enabled(with_gradients), recorder:
            results = results_in(model(*args, **kwargs))
        return Trace(
            recorder.nodes,
            [recorder.node_of(tensor) for tensor in results],
            recorder.calls,
            {name: type(each) for name, each in modules.items()},
            # A head may mask logits with −∞.
            all(float(t.detach().max()) < math.inf for t in results if t.numel()),
            _cut_off(recorder.parameters, results) if with_gradients else None,
            recorder.unregistered,
            recorder.measured,
        )


def bypassed_parameters(model: nn.Module, example: Example) -> set[str]:
    """Those of torch.nn's layers whose Python code is skipped in eval mode without gradients."""
    if not any(isinstance(module, nn.TransformerEncoderLayer) for module in model.modules()):
        return set()
    args, kwargs = arguments(example)
    with model_kept(model), random_state_kept(0), torch.no_grad(), ExitStack() as stack:
        _set_mode(model, False, stack)
        with Recorder(model, stack) as recorder:
            model(*args, **kwargs)
    fused = (node for node in recorder.nodes if node.name == "_transformer_encoder_layer_fwd")
    return {name for node in fused for operand in node.inputs for name in operand.parameters}


def changed_buffers(model: nn.Module, example: Example) -> set[str]:
    """Those that a forward pass in train mode writes to, or replaces."""
    args, kwargs = arguments(example)
    before = {name: each.clone() for name, each in model.named_buffers()}
    with model_kept(model), random_state_kept(0), torch.no_grad(), ExitStack() as stack:
        _set_mode(model, True, stack)
        with WeightKeeper(model.parameters(), stack):
            model(*args, **kwargs)
        after = model.named_buffers()
        return {plain_name(n) for n, b in after if n not in before or not torch.equal(b, before[n])}
