"""Saves the weights that a forward pass writes to, and puts them back."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..._core import InputError
from .._running import refuse_collective, tensors_in
from .operations import Operation, by_name, describe


class WeightKeeper(TorchDispatchMode):
    """Some forward passes rescale their own weights, or a teacher's. `undo` restores them."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It is off already, and turning it off for each operation is slow.

    def __init__(self, parameters: Iterable[Tensor], undo: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weights, self._undo = [parameter.data for parameter in parameters], undo

    @cached_property
    def _unsaved(self) -> dict[int, list[Tensor]]:
        by_storage = defaultdict(list)
        for weight in self._weights:
            by_storage[storage_of(weight)].append(weight)
        return by_storage

    def _guard(self, operation: Operation, args: Any, kwargs: Any) -> None:
        """Saves the weights that the operation will write to."""
        if operation.is_collective:
            refuse_collective(operation.op)
        if operation.written:
            given = by_name(operation, args, kwargs)
            for tensor in tensors_in([given.get(key) for key in operation.written]):
                for weight in self._unsaved.pop(storage_of(tensor), ()):
                    self._undo.callback(weight.copy_, weight.clone())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._guard(describe(op), args, kwargs or {})
        return op(*args, **(kwargs or {}))


def storage_of(tensor: Tensor) -> int:
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise InputError(
            "the model runs under vmap or another transform of torch.func, whose tensors cannot be "
            "followed. Give the module that is mapped."
        )
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0
