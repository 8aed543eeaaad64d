"""Runs a model with no weights, so that one of any size can be traced on any machine.

Its matrices stay on the meta device. Vectors, buffers and activations are real, and an operation
that mixes the two gives random values. Shapes and constants are all that a trace keeps.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..._core import InputError
from .._running import Example, arguments, by_default_on, plain_name, tensors_in

#: The sequences and tokens that are enough for a model with no weights.
CORNER = 2, 16
Found = TypeVar("Found")


def with_values(example: Example, device: torch.device) -> Example:
    """It may have been made on the meta device too. Ones serve as tokens and as masks."""
    args, kwargs = tree_map_only(
        Tensor, lambda t: torch.ones_like(t, device=device) if t.is_meta else t, arguments(example)
    )
    return args or kwargs  # type: ignore[no-any-return]


def _corner_of(example: Example) -> Example:
    given = dict(example) if isinstance(example, Mapping) else example
    first = next((t.shape[:2] for t in tensors_in(given) if t.dim() > 1), None)

    def corner(tensor: Tensor) -> Tensor:
        return tensor[: CORNER[0], : CORNER[1]] if tensor.shape[:2] == first else tensor

    cut: Example = tree_map_only(Tensor, corner, given)
    return cut


def on_first_that_runs(
    run: Callable[[Example], Found], example: Example, others: Iterable[Example] = ()
) -> Found:
    """A corner of the example comes first: activations are real, and a whole batch may not fit."""
    errors = []
    for own in chain((_corner_of(example), example), others):
        try:
            return run(own)
        except Exception as error:  # The user's own code may raise anything.
            errors.append(error)
    raise InputError(
        f"the model could not be run without its weights: {type(errors[1]).__name__}: "
        f"{errors[1]}. The example must suit it, and custom kernels must be off."
    ) from errors[1]


class _Hollow(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def _blank(self, like: Tensor) -> Tensor:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=self._device)

    def _random(self, like: Tensor) -> Tensor:
        values = torch.empty_like(like, device=self._device)
        return values.uniform_(-1, 1) if like.is_floating_point() else values.zero_()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        on_meta = {each.is_meta for each in tensors_in((args, kwargs))}
        # A forward pass may send a tensor to its weights' device, or the weights to the tensor's.
        if (device := kwargs.get("device")) is not None:
            if on_meta == {True} and op is torch.ops.aten._to_copy.default:
                kwargs["device"] = torch.device("meta")
            elif device.type == "meta":
                kwargs["device"] = self._device
        if True not in on_meta:
            return op(*args, **kwargs)
        if op is torch.ops.aten._local_scalar_dense.default:
            return 1.0 if args[0].is_floating_point() else 1
        if False not in on_meta:
            return op(*args, **kwargs)
        if op._schema.arguments[0].is_write:
            return args[0]
        try:
            own, named = tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs))
            result = op(*own, **named)
        except RuntimeError:  # It has no kernel for shapes alone. Unwritten memory costs nothing.
            own, named = tree_map_only(
                Tensor, lambda t: self._blank(t) if t.is_meta else t, (args, kwargs)
            )
            result = op(*own, **named)
        return tree_map_only(Tensor, self._random, result)


def _has_values(tensor: Tensor) -> bool:
    return type(tensor.data) is Tensor and not tensor.is_meta


def _stand_in(tensor: Tensor, like: Tensor | None, device: torch.device) -> Tensor:
    is_parameter = isinstance(tensor, nn.Parameter)
    if is_parameter and sum(size > 1 for size in tensor.shape) > 1:
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    elif _has_values(tensor) and not is_parameter:
        values = tensor.detach().to(device, copy=True)
    elif like is not None and like.shape == tensor.shape and _has_values(like):
        values = like.detach().to(device, tensor.dtype, copy=True)
    else:  # A whole number may be an index.
        is_one = tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
        values = torch.full(tensor.shape, is_one, dtype=tensor.dtype, device=device)
    return nn.Parameter(values, tensor.requires_grad) if is_parameter else values


def remove_parallel_hooks(model: nn.Module, undo: ExitStack) -> None:
    """They would gather the shards."""
    for module in model.modules():
        tables: list[Any] = [module._forward_pre_hooks, module._forward_hooks]
        for table in tables:
            undo.callback(table.update, dict(table))
            undo.callback(table.clear)
            for key, hook in list(table.items()):
                if str(getattr(hook, "__module__", "")).startswith("torch.distributed"):
                    del table[key]


@contextmanager
def hollowed(
    model: nn.Module, device: torch.device, like: Mapping[str, Tensor] | None = None
) -> Iterator[None]:
    """Inside, the model runs on `device`, whether it is real, sharded or on the meta device.

    Its vectors are ones. A buffer that has no values takes those of its name in `like`.
    """
    made: dict[int, Tensor] = {}
    with ExitStack() as stack:
        for prefix, module in model.named_modules():
            loose = [
                key
                for key, value in vars(module).items()
                if isinstance(value, Tensor) and value.is_meta
            ]
            tables: list[tuple[Any, Any]] = [
                (t, list(t)) for t in (module._parameters, module._buffers)
            ]
            for table, keys in (*tables, (vars(module), loose)):
                for key in (key for key in keys if table[key] is not None):
                    if id(tensor := table[key]) not in made:
                        name = plain_name(f"{prefix}.{key}" if prefix else key)
                        made[id(tensor)] = _stand_in(tensor, (like or {}).get(name), device)
                    stack.callback(table.__setitem__, key, tensor)
                    table[key] = made[id(tensor)]
        remove_parallel_hooks(model, stack)
        with by_default_on(device), _Hollow(device):
            yield
