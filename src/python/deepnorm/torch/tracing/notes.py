"""What is kept of an operation's values, since the graph holds no activations."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .chance import Chance, derived, drawn
from .graph import Constant, Node
from .operations import Operation

#: A tensor among an operation's arguments: the argument's name, the tensor, and its node.
Held = tuple[str, Tensor, Node]


def note_gradients(held: list[Held], is_used: bool = True) -> None:
    for _, tensor, node in held:
        if tensor.requires_grad:
            node.follows_gradient = True
        elif is_used and node.follows_gradient and torch.is_grad_enabled():
            node.loses_gradient = True


def _summary(tensor: Tensor) -> Constant:
    values = tensor.detach().float().flatten()
    low, high = (float(end) for end in values.aminmax())
    if low == 0 and high > 0:
        low = float(values[values != 0].min())
    return Constant(high, True) if low == high else Constant(float(values.mean()), False)


def note_sizes(held: list[Held], is_sum: bool) -> None:
    """Of the constants that multiply, and of the activations that are added to each other."""
    for _, tensor, node in held:
        if not node.size or tensor.is_complex() or tensor.is_nested:
            continue
        if is_sum:
            if len(held) == 2 and node.is_active and node.is_float and node.norm is None:
                node.norm = torch.linalg.vector_norm(tensor.detach().float())
        elif node.is_decided_by_data:
            node.constant = Constant(math.nan, False)
        elif node.is_active or node.constant:
            continue
        elif node.chance:
            node.constant = Constant(node.chance.mean, True)
        elif not node.parameters or node.stored_size == max(node.shape, default=1):
            node.constant = _summary(tensor)


def chance_of(operation: Operation, given: dict[str, Any], held: list[Held]) -> Chance | None:
    for _, _, node in () if operation.traits.fills else held:
        if node.chance:
            return derived(operation.name, node.chance, given.get("other"))
    return drawn(operation.name, given, bool(operation.written))


def without_luck(name: str, given: dict[str, Any], result: Any, chance: Chance | None) -> Any:
    """So that no value and no layer is dropped."""
    if name == "native_dropout":
        return given["input"].clone(), torch.ones_like(result[1])
    if name in ("rand", "rand_like", "uniform") and chance:
        result.fill_(chance.mean + 0.5 * chance.is_uniform)
    return result


def copy_of_active(held: list[Held]) -> Tensor | None:
    """The operation's one activation."""
    active = [tensor for _, tensor, node in held if node.is_active and node.is_float]
    return active[0].clone() if len(active) == 1 else None


def passes(name: str, before: Tensor | None, after: Tensor, read: list[Node]) -> bool:
    """A clamp must leave all values, and a mask of padding some. A mask on the data is unknown."""
    if name == "native_dropout":
        return True
    looks = name not in ("where", "masked_fill")
    if not looks and any(x.is_decided_by_data for x in read):
        return False
    if before is None:
        return not looks
    same = before == after
    return bool(same.all() if looks else same.any())


def is_causal(weights: Tensor | None, hidden: Callable[[Tensor], Tensor]) -> bool | None:
    """Whether each first token is kept from the second, although the second may see itself."""
    if weights is None or weights.dim() < 2 or min(weights.shape[-2:]) < 2:
        return None
    return bool(hidden(weights[..., 0, 1]).all() and not hidden(weights[..., 1, 1]).all())


def kernel_is_causal(given: dict[str, Any]) -> bool | None:
    if given.get("is_causal") or given.get("causal") or given.get("custom_mask_type"):
        return True
    mask = given.get("attn_mask", given.get("attn_bias", given.get("bias")))
    if mask is None:
        return None if "4" in given else False
    return is_causal(mask, lambda m: ~m if m.dtype == torch.bool else m < -1e3)
