"""A forward pass as a graph of operations, with shapes and constants but no activations."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .chance import Chance
from .operations import Traits


@dataclass(frozen=True)
class Constant:
    """A tensor that multiplies another. Zeros beside other values are a mask, and are left out."""

    mean: float
    is_uniform: bool


@dataclass(eq=False, slots=True)
class Node:
    """One tensor, and the operation that made it."""

    id: int
    shape: torch.Size
    size: int
    stride: tuple[int, ...]
    offset: int
    is_float: bool
    #: The modules that were running, from the outermost.
    modules: tuple[str, ...]
    op: Any
    name: str
    traits: Traits
    #: By the schema's names, with nodes for tensors.
    args: dict[str, Any]
    inputs: list[Node]
    active_inputs: list[Node]
    #: Which of the operation's results this is.
    index: int = 0
    #: An activation, as against what parameters and constants alone decide.
    is_active: bool = False
    #: The parameters behind a tensor that is not active.
    parameters: frozenset[str] = frozenset()
    #: A mask that comes from comparing activations, and so is no constant.
    is_decided_by_data: bool = False
    #: The example's tokens, however they were moved about.
    is_tokens: bool = False
    constant: Constant | None = None
    indices: Tensor | None = None
    is_causal: bool | None = None
    chance: Chance | None = None
    #: A guard that lets its input through.
    is_idle_guard: bool = False
    #: Whether it, or a tensor behind it, takes a gradient.
    follows_gradient: bool = False
    #: Whether it was used where it should have passed that gradient back, and could not.
    loses_gradient: bool = False
    #: Its length, if it was added to another activation.
    norm: Tensor | None = None
    #: The modules that returned it, from the innermost.
    returned_by: tuple[str, ...] = ()

    @property
    def stored_size(self) -> int:
        """Without the copies that broadcasting makes."""
        return math.prod(n for n, step in zip(self.shape, self.stride, strict=True) if step)


@dataclass
class Trace:
    nodes: list[Node]
    outputs: list[Node]
    #: For each module, the first tensor that each of its calls returned.
    calls: dict[str, list[Node | None]]
    classes: dict[str, type]
    is_finite: bool
    #: The trainable parameters that no gradient reaches; None if that is not known.
    cut_off: set[str] | None
    #: The modules that used a Parameter which the model does not hold.
    unregistered: set[str]
    #: The parameters from which a Python number was made, as by `item`.
    measured: set[str]


def attention_keys(args: dict[str, Any], kind: type) -> tuple[str, str, str] | None:
    """The names of query, key and value in a fused kernel, from whichever library."""
    if "query" not in args and "q" not in args:
        return None
    for names in (("query", "key", "value"), ("q", "k", "v")):
        if all(isinstance(args.get(name), kind) for name in names):
            return names
    return None


def attention_operands(node: Node) -> list[Node] | None:
    names = attention_keys(node.args, Node)
    return [node.args[name] for name in names] if names else None


def attention_scale(args: dict[str, Any], head_size: int) -> float:
    """What such a kernel multiplies its logits by."""
    given = (value for name, value in args.items() if name.endswith("scale"))
    return next((float(x) for x in given if isinstance(x, int | float)), float(head_size**-0.5))
