"""Calls the user's model, and leaves no mark on it."""

import copy
import dataclasses
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from .._core import InputError

#: A tensor, a tuple of arguments, or a mapping of keywords.
Example = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch.compile and data parallelism, whose forward has no side effects."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}. Give a torch.nn.Module.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if "_orig_mod" in model._modules:
        return unwrapped(model.get_submodule("_orig_mod"))
    for name, tensor in model.named_parameters():
        if tensor.is_meta or type(tensor.data) is not Tensor or nn.parameter.is_lazy(tensor):
            raise InputError(
                f"{name!r} is on the meta device, lazy, sharded or quantized. Give the model with "
                "plain weights, before it is sharded. A narrower one has the same constants."
            )
    return model


def arguments(example: Example) -> Arguments:
    """A copy, since a forward pass may write to its input and fill its cache."""
    if isinstance(example, Mapping):
        given: Arguments = ((), dict(example))
    elif isinstance(example, Tensor | tuple | list):
        given = ((example,) if isinstance(example, Tensor) else tuple(example), {})
    else:
        raise InputError(
            f"the example is a {type(example).__name__}. Give a tensor, a tuple of arguments, or "
            "a dict of keywords."
        )
    copies: Arguments = tree_map(_copied, given)
    return copies


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    try:
        return value if callable(value) else copy.deepcopy(value)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"the example's {type(value).__name__} cannot be copied. Leave it out, or make it "
            "under torch.no_grad()."
        ) from error


def backward_graph(outputs: list[Tensor]) -> set[Any]:
    """Autograd's nodes. Those of leaves have a `variable`."""
    found: set[Any] = set()
    stack: list[Any] = [output.grad_fn for output in outputs]
    while stack:
        if (node := stack.pop()) is not None and node not in found:
            found.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
    return found


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


@contextmanager
def random_state_kept(seed: int) -> Iterator[None]:
    """Layer drop and masking also draw from Python's and NumPy's generators."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed % 2**32)
        accelerator = torch.accelerator.current_accelerator()
        stack.enter_context(
            torch.random.fork_rng(
                range(torch.accelerator.device_count()),
                device_type=accelerator.type if accelerator else "cpu",
            )
        )
        torch.manual_seed(seed)
        yield


@contextmanager
def model_kept(model: nn.Module) -> Iterator[None]:
    """Restores modes, caches and running statistics. The trace guards the weights' values."""
    tables = [
        (table, dict(table))
        for module in model.modules()
        for table in (vars(module), module._buffers, module._parameters)
        if isinstance(table, dict)
    ]
    data = [(tensor, tensor.data) for tensor in (*model.parameters(), *model.buffers())]
    buffers = [(each, each.clone()) for each in model.buffers() if each.layout == torch.strided]
    generators = [
        (value, value.get_state())
        for _, saved in tables
        for value in saved.values()
        if isinstance(value, torch.Generator)
    ]
    # A weight that autocast took from its cache would not be seen as a parameter.
    has_cache = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.set_autocast_cache_enabled(has_cache)
        for table, saved in tables:
            table.clear()
            table.update(saved)
        for tensor, own in data:
            tensor.data = own
        for buffer, values in buffers:
            if not torch.equal(buffer, values):  # An expanded one cannot be written to.
                buffer.data.copy_(values)
        for generator, state in generators:
            generator.set_state(state)
