"""Makes a node of each tensor that an operation reads or gives."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._running import named_parameters, tensors_in
from .graph import Node, attention_operands
from .keeper import WeightKeeper, storage_of
from .notes import (
    Held,
    chance_of,
    copy_of_active,
    is_causal,
    kernel_is_causal,
    note_gradients,
    note_sizes,
    passes,
    without_luck,
)
from .operations import Operation, Traits, by_name, describe, traits_of

#: Larger tensors of indices are not kept, and a matrix that they split then has no known role.
MOST_INDICES = 1 << 16
#: Operations that hide an addition, as plain ones.
_SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "lerp": lambda x, end, weight: x * (1 - weight) + end * weight,
    "addmm": lambda x, a, b, beta=1, alpha=1: x * beta + torch.mm(a, b) * alpha,
    "rsub": lambda x, other, alpha=1: x * -alpha + other,
}


#: What makes a tensor that no operation of the forward pass made.
_GIVEN = Operation(None, "", Traits())
_OVERWRITE = Operation(None, "overwrite", traits_of("overwrite"))


class Recorder(WeightKeeper):
    """It runs for each operation of a model of any depth, so its common path is kept short."""

    def __init__(self, model: nn.Module, undo: ExitStack, with_gradients: bool = False) -> None:
        self.parameters = parameters = named_parameters(model)
        super().__init__(parameters.values(), undo)
        self.nodes: list[Node] = []
        self.modules: tuple[str, ...] = ()
        self.calls: dict[str, list[Node | None]] = defaultdict(list)
        self.unregistered: set[str] = set()
        self.measured: set[str] = set()
        self._with_gradients = with_gradients
        self._known: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        #: By storage; and the id of the latest of them.
        self._last_write: dict[int, Node] = {}
        self._latest_write = -1
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._shapes = {parameter.shape for parameter in parameters.values()}

    def add(
        self, tensor: Tensor, operation: Operation, args: dict[str, Any], read: list[Node]
    ) -> Node:
        """`read` are the operands whose values the operation used."""
        inputs, active = [], []
        for operand in read:
            # An expert that gets no token adds nothing, and so counts as not reached.
            if operand.is_float and operand.size:
                inputs.append(operand)
                if operand.is_active:
                    active.append(operand)
        if tensor.layout is torch.strided and not tensor.is_nested:
            shape, stride, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        else:
            shape, stride, offset = torch.Size(), (), 0
        dtype = tensor.dtype
        is_float = dtype.is_floating_point or dtype.is_complex
        node = Node(
            len(self.nodes), shape, shape.numel(), stride, offset, is_float, self.modules,
            operation.op, operation.name, operation.traits, args, inputs, active,
        )  # fmt: skip
        if read:
            _inherit(node, read)
        if not is_float and node.size <= MOST_INDICES:
            node.indices = tensor
        self.nodes.append(node)
        self._known[id(tensor)] = weakref.ref(tensor), node
        return node

    def add_example(self, tensors: list[Tensor]) -> None:
        has_tokens = False
        for tensor in tensors:
            is_mask = bool(((tensor == 0) | (tensor == 1)).all()) and tensor.dim() <= 2
            node = self.add(tensor, _GIVEN, {}, [])
            node.is_active = tensor.is_floating_point() and not is_mask
            node.is_tokens = not (has_tokens or is_mask or node.is_float)
            has_tokens = has_tokens or node.is_tokens

    def node_of(self, tensor: Tensor) -> Node:
        known = self._known.get(id(tensor))
        if known is None or known[0]() is not tensor:
            node = self.add(tensor, _GIVEN, {}, [])
            if name := self._names.get(id(tensor)) or self._name_by_place(tensor):
                node.parameters = frozenset((name,))
            elif isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                self.unregistered.add(self.modules[-1] if self.modules else "")
            return node
        node = known[1]
        write = self._last_write.get(storage_of(tensor)) if self._latest_write > node.id else None
        if write is None or write.id <= node.id:
            return node
        # It was changed through another view of its memory.
        is_whole = write.stored_size * tensor.element_size() == tensor.untyped_storage().nbytes()
        parts = [write] if is_whole else [node, write]
        return self.add(tensor, _OVERWRITE, {"parts": parts}, parts)

    def _name_by_place(self, tensor: Tensor) -> str | None:
        """Of the parameter whose `.data` it is."""
        place = _place(tensor)
        return self._places.get(place) if place[2] in self._shapes else None

    @cached_property
    def _places(self) -> dict[object, str]:
        return {_place(parameter): name for name, parameter in self.parameters.items()}

    def enter(self, name: str, _module: nn.Module, _args: object) -> None:
        self.modules += (name,)

    def leave(self, name: str, _module: nn.Module, _args: object, output: object) -> None:
        first = output[0] if isinstance(output, (tuple, list)) and output else output
        node = self.node_of(first) if isinstance(first, Tensor) else None
        self.calls[name].append(node)
        if node:
            node.returned_by += (name,)
        self.modules = self.modules[:-1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation, kwargs = describe(op), kwargs or {}
        _, name, traits, _, written, is_collective = operation
        if written or is_collective:
            self._guard(operation, args, kwargs)
        if name in _SPELLED_OUT and "out" not in kwargs:
            if name != "addmm" or self.node_of(args[0]).is_active or kwargs:
                return self._spell_out(name, args, kwargs, in_place=bool(written))
        given = by_name(operation, args, kwargs)
        operands, held = self._as_nodes(given)
        if name == "copy":
            read = [operands["src"]]
        else:
            read = [] if traits.fills else [node for key, _, node in held if key != "out"]
        # All that needs the operands' values comes first, since the operation may overwrite them.
        if self._with_gradients and any(node.is_float and node.size for node in read):
            # A selective checkpoint detaches a result, to keep it, before autograd has marked that.
            note_gradients(held, is_used=name != "detach")
        if name in ("add", "mul", "div") or traits.is_norm:
            note_sizes(held, is_sum=name == "add")
        elif name == "_local_scalar_dense":
            self.measured |= read[0].parameters
        guarded = copy_of_active(held) if traits.guards else None
        chance = chance_of(operation, given, held)
        result = op(*args, **kwargs)
        if chance or name == "native_dropout":
            result = without_luck(name, given, result, chance)
        for index, tensor in enumerate((result,) if type(result) is Tensor else tensors_in(result)):
            node = self.add(tensor, operation, operands, read)
            node.index, node.chance = index, None if node.is_active else chance
            if traits.guards and not chance:
                node.is_idle_guard = passes(name, guarded, tensor, read)
            if written:
                self._last_write[storage_of(tensor)], self._latest_write = node, node.id
            if traits.is_softmax:
                node.is_causal = is_causal(tensor, lambda weight: weight == 0)
            elif index == 0 and len(held) > 2 and attention_operands(node):
                node.is_causal = kernel_is_causal(given)
        return result

    def _spell_out(self, name: str, args: Any, kwargs: Any, in_place: bool) -> Any:
        if self._with_gradients:
            note_gradients([("", each, self.node_of(each)) for each in tensors_in(args)])
        with self, torch.no_grad():  # Autograd has seen the whole operation already.
            result = _SPELLED_OUT[name](*args, **kwargs)
            return args[0].copy_(result) if in_place else result

    def _as_nodes(self, given: dict[str, Any]) -> tuple[dict[str, Any], list[Held]]:
        """The arguments with nodes for tensors, and those tensors."""
        operands, held = given.copy(), []
        for key, value in given.items():
            if isinstance(value, Tensor):
                operands[key] = node = self.node_of(value)
                held.append((key, value, node))
            elif isinstance(value, (tuple, list)):
                operands[key] = items = list(value)
                for index, item in enumerate(value):
                    if type(item) is not int and isinstance(item, Tensor):
                        items[index] = node = self.node_of(item)
                        held.append((key, item, node))
        return operands, held


def _inherit(node: Node, read: list[Node]) -> None:
    """Gives a new node what follows from its operands."""
    traits = node.traits
    if not node.active_inputs:
        parameters = frozenset().union(*[operand.parameters for operand in node.inputs])
        if not (parameters and (traits.is_lookup or traits.is_product)):
            node.parameters = parameters
            for operand in read:
                node.is_decided_by_data |= operand.is_decided_by_data
                node.is_tokens |= traits.moves and operand.is_tokens
            return
    node.is_active, node.is_decided_by_data = True, traits.compares
    for operand in node.inputs:
        node.follows_gradient |= operand.follows_gradient


def _place(tensor: Tensor) -> tuple[int, int, torch.Size]:
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0, 0, torch.Size()
    return storage_of(tensor), int(tensor.storage_offset()), tensor.shape
