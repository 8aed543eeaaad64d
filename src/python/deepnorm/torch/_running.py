"""Calls the user's model, and leaves no mark on it."""

import copy
import dataclasses
import gc
import operator
import random
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from .._core import InputError

#: A tensor, a tuple of arguments, or a mapping of keywords.
Example = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
#: Wrappers put these in a parameter's name, and leave them out of a checkpoint.
WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
FSDP1_ORDER = (
    "With FullyShardedDataParallel, call plan and apply before you wrap the model, wrap it with "
    "use_orig_params=True, and build the optimizer with deepnorm.torch.optimizer."
)
#: The random state, torch.compile's stance and the fast path belong to the whole process.
_PROCESS = threading.RLock()
_MODULE_KEYS = frozenset(vars(nn.Module()))
_HAS_ALL_RANKS = ContextVar("has_all_ranks", default=False)
_CHANGEABLE = (dict, list, Tensor, torch.Generator)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch.compile and data parallelism, whose forward has no side effects."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}. Give a torch.nn.Module.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if "_orig_mod" in model._modules:
        return unwrapped(model.get_submodule("_orig_mod"))
    return model


def plain_name(name: str) -> str:
    for wrapper in WRAPPERS if "_mod" in name else ():  # Each has it, and few names do.
        name = name.replace(wrapper, "")
    return name


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that a checkpoint has."""
    return {plain_name(name): parameter for name, parameter in model.named_parameters()}


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def is_flat_parameter(tensor: Tensor) -> bool:
    return hasattr(tensor, "_is_flat_param")


def by_default_on(device: torch.device | str) -> AbstractContextManager[Any]:
    """Where tensors are made. Setting it slows every operation, so it is set only if it differs."""
    own = torch.device(device)
    return nullcontext() if torch.get_default_device() == own else own


def runnable(model: nn.Module) -> nn.Module:
    """The unwrapped model, if one process can run it."""
    model = unwrapped(model)
    for name, tensor in model.named_parameters():
        if nn.parameter.is_lazy(tensor):
            state = "lazy. Run the model once first"
        elif tensor.is_meta:
            state = "on the meta device. Make a plan from a model that has values, and give that"
        elif is_sharded(tensor):
            state = (
                "sharded. Make a plan before sharding, and give that, or give audit collective=True"
            )
        elif type(tensor.data) is not Tensor:
            state = f"a {type(tensor.data).__name__}. Give the model with plain weights"
        else:
            continue
        raise InputError(f"{name!r} is {state}.")
    return model


@contextmanager
def collectives_allowed() -> Iterator[None]:
    """While all ranks make the same call."""
    token = _HAS_ALL_RANKS.set(True)
    try:
        yield
    finally:
        _HAS_ALL_RANKS.reset(token)


def is_collective(op: Any) -> bool:
    return "c10d" in getattr(op, "namespace", "")


def refuse_collective(op: Any) -> None:
    """The other ranks may not be making this call, and it would wait for them for ever."""
    if is_collective(op) and not _HAS_ALL_RANKS.get():
        raise InputError(
            f"{op.__name__} talks to other ranks, and a check runs on one. Check the model and the "
            "optimizer before they are made parallel."
        )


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
    if (tensors := list(tensors_in(given))) and not any(map(Tensor.numel, tensors)):
        raise InputError("the example is empty. Give it a sequence or more.")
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
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def results_in(output: object) -> list[Tensor]:
    """The floats that a model returned, also as the attributes of an object of its own."""
    found = list(tensors_in(output)) or tensors_in(getattr(output, "__dict__", None))
    return [tensor for tensor in found if tensor.is_floating_point()]


@contextmanager
def random_state_kept(seed: int) -> Iterator[None]:
    """Layer drop and masking also draw from Python's and NumPy's generators."""
    with _PROCESS, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed % 2**32)
        if torch.accelerator.is_available() and (kind := torch.accelerator.current_accelerator()):
            devices = range(torch.accelerator.device_count())
            stack.enter_context(torch.random.fork_rng(devices, device_type=kind.type))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.manual_seed(seed)
        yield


@contextmanager
def collector_paused() -> Iterator[None]:
    """A deep model's graph is millions of live objects, which each collection would go through."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def model_kept(model: nn.Module) -> Iterator[None]:
    """Restores modes, caches and running statistics. The trace guards the weights' values."""
    with _PROCESS, _restored(model), torch.inference_mode(False):
        with torch.compiler.set_stance("force_eager"), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            yield


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    modules = list(model.modules())
    held = [vars(each)[key] for each in modules for key in vars(each).keys() - _MODULE_KEYS]
    held = [value for value in held if isinstance(value, _CHANGEABLE)]
    owned = (t for each in modules for t in (vars(each), each._buffers, each._parameters))
    tables = [(table, dict(table)) for table in (*owned, *held) if isinstance(table, dict)]
    lists = [(value, list(value)) for value in held if isinstance(value, list)]
    values = [t for each in modules for t in each._buffers.values() if t is not None]
    values += [t for t in held if type(t) is Tensor and not t.requires_grad and not t.is_meta]
    weights = [p for each in modules for p in each._parameters.values() if p is not None]
    data = [(tensor, tensor.data) for tensor in (*weights, *values)]
    buffers = [(each, each.clone()) for each in set(values) if each.layout == torch.strided]
    generators = [(each, each.get_state()) for each in held if isinstance(each, torch.Generator)]
    # A weight that autocast took from its cache would not be seen as a parameter.
    has_cache = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(has_cache)
        for table, saved in tables:
            if len(table) != len(saved) or not all(
                map(operator.is_, table.values(), saved.values())
            ):
                table.clear()
                table.update(saved)
        for items, own_items in lists:
            items[:] = own_items
        for tensor, own in data:
            tensor.data = own
        for buffer, before in buffers:
            if not torch.equal(buffer, before):  # An expanded one cannot be written to.
                buffer.data.copy_(before)
        for generator, state in generators:
            generator.set_state(state)
