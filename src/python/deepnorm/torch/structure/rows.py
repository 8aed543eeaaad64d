"""Which rows of which parameter a matrix product uses, and for what."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tracing.graph import Node

Ranges = tuple[tuple[int, int], ...]


class Product(NamedTuple):
    """An activation times a matrix."""

    node: Node
    data: Node
    weight: Node
    #: The axes of the outputs, in the result and in the weight.
    result_axis: int
    weight_axis: int
    columns: int
    #: A convolution over more than one token, or in groups.
    has_window: bool = False

    @property
    def rows(self) -> int:
        return self.weight.shape[self.weight_axis]

    def stored(self) -> tuple[str, int | None, int] | None:
        """The parameter, its axis of outputs if that is known, and the first row that is used.

        None if the weight is computed, as under weight norm, so that its values are not stored.
        """
        node, is_view = self.weight, True
        while node.inputs:
            if not node.traits.moves or len(node.inputs) > 1:
                return None
            is_cast = node.stride == node.inputs[0].stride and not node.inputs[0].inputs
            is_view = is_view and (node.traits.views or (node.name == "_to_copy" and is_cast))
            node = node.inputs[0]
        (name,) = node.parameters
        step = self.weight.stride[self.weight_axis]
        for axis, size in enumerate(node.shape):
            if is_view and node.stride[axis] == step and size >= self.rows and size > 1:
                return name, axis, max(0, self.weight.offset - node.offset) // step % size
        return name, None, 0


def factors_of(node: Node) -> list[Node]:
    """The two matrices of a product, without any bias."""
    if not node.traits.is_product or len(node.inputs) < 2:
        return []
    return node.inputs[1:3] if "add" in node.name else node.inputs[:2]


def product_at(node: Node) -> Product | None:
    if not node.traits.is_product:
        return None
    match factors_of(node):
        case [data, weight] if weight.parameters and node.name.endswith("convolution"):
            has_window = weight.size != weight.shape[0] * data.shape[1] or node.args["transposed"]
            return Product(node, data, weight, 1, 0, weight.shape[1], has_window)
        case [data, weight] if weight.parameters and len(weight.shape) > 1:
            return Product(node, data, weight, -1, -1, weight.shape[-2])
        case [weight, data] if weight.parameters and len(weight.shape) > 1:
            return Product(node, data, weight, -min(2, len(node.shape)), -2, weight.shape[-1])
    return None


def mask_before(node: Node, mask: Tensor | None, operand: Node) -> Tensor | None:
    """The operand's values that reach those of the node under `mask`. None stands for all."""
    if node.traits.moves and node.op and not node.traits.copies:
        is_whole = mask is None and operand.size == node.size
        return None if is_whole else _pulled_back(node, mask, operand)
    if mask is None or len(operand.shape) > len(node.shape):
        return None
    sizes = zip(reversed(operand.shape), reversed(node.shape), strict=False)
    if not all(own in (1, other) or other == 1 for own, other in sizes):
        return None
    return mask.expand(torch.broadcast_shapes(operand.shape, node.shape)).sum_to_size(operand.shape)


@torch.inference_mode(False)
def _pulled_back(node: Node, mask: Tensor | None, operand: Node) -> Tensor | None:
    """Autograd knows how each move sends values back."""
    if node.name in ("view_as_complex", "view_as_real"):
        mask = torch.ones(node.shape) if mask is None else mask
        return mask.sum(-1) if node.name == "view_as_real" else torch.stack([mask, mask], -1)
    blanks = {each: torch.zeros(each.shape, requires_grad=True) for each in node.inputs}

    def blank(value: Any) -> Any:
        if isinstance(value, list):
            return [blank(item) for item in value]
        if not isinstance(value, Node):
            return value
        if value.is_float:
            return blanks[value]
        if value.indices is None:
            raise LookupError
        return value.indices.cpu()

    try:
        with torch.enable_grad():
            result = node.op(**{key: blank(value) for key, value in node.args.items()})
    except (LookupError, RuntimeError):
        return None
    result = result[node.index] if isinstance(result, list | tuple) else result
    given = torch.ones(node.shape) if mask is None else mask
    return torch.autograd.grad(result, blanks[operand], given)[0]


def rows_under(product: Product, mask: Tensor | None) -> set[int]:
    if mask is None:
        return set(range(product.rows))
    used = mask.movedim(product.result_axis, 0).unsqueeze(-1).flatten(1).sum(1)
    return set(used.nonzero().flatten().tolist())


def as_ranges(rows: set[int], first: int) -> Ranges:
    if rows and max(rows) - min(rows) < len(rows):
        return ((first + min(rows), first + max(rows) + 1),)
    starts = sorted(row for row in rows if row - 1 not in rows)
    stops = sorted(row + 1 for row in rows if row + 1 not in rows)
    return tuple((first + a, first + b) for a, b in zip(starts, stops, strict=True))
