"""Tells the operations that pass one tensor on: copies, multipliers, biases and norms."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..tracing.graph import Node

POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1, "square": 2}


class Step(NamedTuple):
    """How a node follows from one earlier node."""

    #: A `gain` and a `shift` belong to the norm before them, and a `scale` and a `bias` to none.
    kind: Literal["copy", "scale", "bias", "norm", "gain", "shift"]
    source: Node
    #: NaN if it is not one number.
    factor: float = 1
    #: What it multiplies by, or adds.
    multiplier: Node | None = None
    addend: Node | None = None
    #: How many values a norm takes together; 0 if that is not known.
    span: int = 0
    epsilon: float = 0
    #: The size of a norm's output for a gain of 1, where one number is its gain, as in ScaleNorm.
    unit: float = 1


@dataclass(frozen=True)
class _Size:
    """A tensor's size, as coefficient · gain · rms(x)^degree for a norm's input x."""

    degree: float
    coefficient: float = 1
    has_spread: bool = False
    gain: Node | None = None
    #: The largest constant that was added to a spread, or that bounds it from below.
    epsilon: float = 0


def value_of(operand: object) -> float:
    if isinstance(operand, Node):
        constant = operand.constant
        return constant.mean if constant and constant.is_uniform else math.nan
    return float(operand) if isinstance(operand, int | float) else math.nan


def gain_of(step: Step) -> tuple[float, float]:
    """A norm's gain acts as slope · stored + offset, as in 1 + w. NaN if that is not known."""
    node, slope, offset = step.multiplier, step.unit, 0.0
    while node and node.inputs:
        source, *others = (operand for operand in node.inputs if operand.parameters)
        is_first = node.args.get("self") is source
        other = value_of(node.args.get("other" if is_first else "self"))
        if node.name == "add" or (node.name == "sub" and is_first):
            offset += slope * other * (1 if node.name == "add" else -1)
        elif node.name == "mul" or (node.name == "div" and is_first and other):
            slope *= other if node.name == "mul" else 1 / other
        elif others or not node.traits.moves:
            return math.nan, math.nan
        node = source
    return slope, offset


def _is_active(operand: object) -> bool:
    return isinstance(operand, Node) and operand.is_active and operand.is_float


def _size(node: object, x: Node, depth: int = 0) -> _Size | None:
    """Follows the algebra of a norm that is written by hand, and so is not misled by its ε."""
    if node is x:
        return _Size(1)
    if not isinstance(node, Node) or not node.is_active:
        if isinstance(node, Node) and node.parameters:
            return _Size(0, gain=node)
        return _Size(0, value_of(node))
    if node.id < x.id or depth > 24:
        return None
    name, args = node.name, node.args
    active = node.active_inputs
    first = _size(active[0], x, depth + 1) if active else None
    if first is None:
        return None
    count = active[0].size / max(node.size, 1)
    if name in ("mul", "div", "bmm"):
        sides = [args.get("self"), args.get("other", args.get("mat2"))]
        a, b = (first if side is active[0] else _size(side, x, depth + 1) for side in sides)
        if a is None or b is None or not b.coefficient:
            return None
        sign = -1 if name == "div" else 1
        terms = active[0].shape[-1] if name == "bmm" else 1
        return _Size(
            a.degree + sign * b.degree,
            a.coefficient * b.coefficient**sign * terms,
            a.has_spread or b.has_spread or (name == "bmm" and node.size < x.size),
            a.gain or b.gain,
            max(a.epsilon, b.epsilon),
        )
    power = POWERS.get(name, args.get("exponent") if name == "pow" else None)
    if name in ("var", "var_mean") and node.index == 0:
        power, first = 2, replace(first, has_spread=True)
    if isinstance(power, int | float):
        coefficient = first.coefficient**power if first.coefficient > 0 else math.nan
        return replace(first, degree=first.degree * power, coefficient=coefficient)
    if name in ("std", "std_mean", "linalg_vector_norm", "norm") and node.index == 0:
        scale = 1 if name.startswith("std") else count ** (1 / (args.get("ord") or 2))
        return replace(first, coefficient=first.coefficient * scale, has_spread=True)
    if name in ("mean", "sum", "var_mean", "std_mean"):
        return replace(
            first,
            coefficient=first.coefficient * (count if name == "sum" else 1),
            has_spread=first.has_spread or first.degree == 2 or active[0].name == "abs",
        )
    if name in ("add", "sub", "maximum", "abs") or node.traits.moves or node.traits.guards:
        others = [_size(other, x, depth + 1) for other in active[1:]]
        floor = value_of(args.get("other", args.get("min")))
        if first.has_spread and floor > 0 and first.coefficient > 0:
            first = replace(first, epsilon=max(first.epsilon, floor / first.coefficient))
        return first if all(other and other.degree == first.degree for other in others) else None
    return None


class Steps(dict[Node, Step | None]):
    """Finds each node's step, once."""

    def __missing__(self, node: Node) -> Step | None:
        step = self[node] = self._find(node)
        return step

    def line(self, node: Node, stop: Node | None = None) -> Iterator[tuple[Node, Step]]:
        """The steps that lead to `node`, from the last back."""
        while node is not stop and (step := self[node]):
            yield node, step
            node = step.source

    def root(self, node: Node, stop: Node | None = None) -> Node:
        while node is not stop and (step := self[node]):
            node = step.source
        return node

    def _find(self, node: Node) -> Step | None:
        name, args = node.name, node.args
        active = node.active_inputs or node.inputs
        if not active or not node.is_float:
            return None
        if node.traits.is_norm and node.index == 0 and "residual" not in args:
            weight, bias = (args.get(key) for key in ("weight", "bias"))
            span = math.prod(args.get("normalized_shape", [0]))
            if "batch_norm" in name:
                span = node.size // node.shape[1]
            return Step("norm", node.inputs[0], 1, weight, bias, span, args.get("eps") or 0)
        if name in ("mul", "div", "add", "sub"):
            return self._arithmetic(node)
        if (
            len(active) == 1
            and (node.traits.moves or node.is_idle_guard)
            and active[0].size == node.size
        ):
            is_activation = name.startswith("clamp") and 0 in (args.get("min"), args.get("max"))
            return None if is_activation else Step("copy", active[0])
        return Step("scale", active[0], -1) if name == "neg" else None

    def _arithmetic(self, node: Node) -> Step | None:
        x, other = node.args["self"], node.args["other"]
        if _is_active(x) and _is_active(other):
            return self._written_norm(node) if node.name in ("mul", "div") else None
        rank = [
            (_is_active(a), a.stored_size) if isinstance(a, Node) else (False, 0)
            for a in (x, other)
        ]
        is_swapped = rank[1] > rank[0]
        x, other = (other, x) if is_swapped else (x, other)
        if not isinstance(x, Node) or x.size != node.size:
            return None
        learned = other if isinstance(other, Node) and other.parameters else None
        if node.name in ("add", "sub"):
            is_vector = not isinstance(other, Node) or other.size == max(other.shape, default=1)
            if not is_vector or (is_swapped and (node.name == "sub" or "alpha" in node.args)):
                return None
            kind = self._kind_before(x) if learned else None
            return Step("shift" if kind in ("norm", "gain") else "bias", x, addend=learned)
        if node.name == "div" and (is_swapped or "rounding_mode" in node.args):
            return None
        if learned and node.name == "mul" and self._kind_before(x) == "norm":
            unit = passage(self, x).factor if learned.size == 1 else 1
            return Step("gain", x, 1 / unit if unit else math.nan, learned, unit=unit)
        value = value_of(other)
        factor = value if node.name == "mul" else 1 / value if value else math.nan
        return Step("scale", x, factor, learned)

    def _kind_before(self, node: Node) -> str | None:
        """Past copies and fixed factors. A norm that has its gain already counts as `gain`."""
        for _, step in self.line(node):
            if step.kind not in ("copy", "scale") or step.multiplier:
                return "gain" if step.kind == "norm" and step.multiplier else step.kind
        return None

    def _uncentred(self, node: Node) -> Node:
        """The x of x − mean(x), or else the node itself."""
        root = self.root(node)
        is_copy = all(step.kind == "copy" for _, step in self.line(node))
        if is_copy and root.name == "sub" and len(root.inputs) == 2:
            x, mean = root.inputs
            centre = _size(mean, x)
            if centre == _Size(1) and mean.stored_size < x.stored_size:
                return x
        return node

    def _written_norm(self, node: Node) -> Step | None:
        small, x = sorted(node.inputs, key=lambda operand: operand.stored_size)
        if small.stored_size == x.stored_size and not small.inputs:
            return None
        for _ in range(8):  # The statistic may be of x before its mean, its gain or a cast.
            size = _size(node, x)
            if size and size.has_spread and abs(size.degree) < 1e-9:
                span = x.size // small.stored_size if small.stored_size < x.size else 0
                source = self._uncentred(x)
                unit = size.coefficient if size.gain and size.gain.size == 1 else 1
                factor = size.coefficient / unit if unit else 0
                return Step("norm", source, factor, size.gain, None, span, size.epsilon, unit)
            sources = x.active_inputs
            if not sources or not (x.name in ("sub", "mul") or x.traits.moves):
                break
            x = sources[0]
        return None


@dataclass(slots=True)
class Passage:
    """What a line of steps comes to."""

    has_norm: bool = False
    #: The product of the multipliers that no later norm undoes.
    factor: float = 1

    def then_earlier(self, step: Step) -> Passage:
        return self if self.has_norm else Passage(step.kind == "norm", self.factor * step.factor)


def passage(steps: Steps, node: Node, stop: Node | None = None) -> Passage:
    result = Passage()
    for _, step in steps.line(node, stop):
        result = result.then_earlier(step)
    return result
