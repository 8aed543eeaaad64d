"""Writes what was read of a model as the document that the C++ library judges."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._call import Result, call
from ._branch import Use
from ._reading import Reading, Stack, Sublayer
from ._rows import product_at
from ._stream import terms_of
from ._trace import Node

Document = dict[str, Any]
SITES = ("input", "inner", "output", "sum")
#: Values in one piece of a matrix, so that no float32 copy of a whole one is made.
PIECE = 1 << 22


def _known(value: float) -> float | None:
    return value if math.isfinite(value) else None


def views_of(tensor: Tensor, axis: int | None, rows: Any) -> list[Tensor]:
    """The rows that have one role. They share the parameter's memory."""
    if axis is None:
        return [tensor.detach()]
    ordered = tensor.detach().movedim(axis, 0)
    starts = [start for start, _ in rows]
    step = starts[1] - starts[0] if len(rows) > 1 else 0
    if step and rows == [(n, n + 1) for n in range(starts[0], starts[-1] + 1, step)]:
        return [ordered[starts[0] : starts[-1] + 1 : step]]
    return [ordered[start:stop] for start, stop in rows]


def _moments(views: list[Tensor]) -> list[float | None]:
    """The count, the sum and the sum of squares."""
    count, total, squares = 0, 0.0, 0.0
    for view in filter(Tensor.numel, map(torch.atleast_1d, views)):
        for piece in view.split(max(1, PIECE * len(view) // view.numel())):
            values = piece.float()
            first = values[(0,) * values.dim()]
            # About one of the values, so that a constant has no spread at all.
            centred, origin, n = values - first, float(first), piece.numel()
            shift, spread = float(centred.sum()), float(centred.square_().sum())
            count, total = count + n, total + shift + n * origin
            squares += spread + 2 * origin * shift + n * origin**2
    return [count, _known(total), _known(squares)]


def _sublayer(sublayer: Sublayer) -> Document:
    branches = sublayer.reader.branches
    softmax, values = next(((b.attention, b.values) for b in branches if b.values), (None, None))
    return {
        "module": sublayer.module,
        "branches": sublayer.branches or ["other"],
        "norm_sites": [site for site in SITES if site in sublayer.sites],
        "alpha": _known(sublayer.alpha),
        "branch_multiplier": _known(sublayer.branch),
        "input_multiplier": _known(sublayer.input),
        "epsilon": sublayer.epsilon,
        "causal": softmax.is_causal if softmax else None,
        "head_size": values.shape[-1] if values else 0,
        "qk_norm": any(branch.norms & {"query", "key"} for branch in branches),
    }


def _reads(stack: Stack, lower: Stack) -> bool:
    """Whether its cross-attention takes the lower stack's output."""
    end = lower.sublayers[-1].addition.end
    return any(
        sublayer.reader.reaches(product.data, end)
        for sublayer in stack.sublayers
        for branch in sublayer.reader.branches
        for product, states in branch.products.items()
        if branch.kind == "cross" and "value" in states
    )


def _rms(node: Node) -> float | None:
    return None if node.norm is None else _known(float(node.norm) / math.sqrt(node.size))


def _own_tables(fork: Node, reading: Reading) -> list[str]:
    """The embeddings whose sum is a stack's input; none if a head is tied to one."""
    tables: set[str] = set()
    terms = [fork]
    while terms:
        node = terms.pop()
        if node.name == "embedding":
            tables |= node.inputs[0].parameters
        elif node.is_active:
            if not (sums := terms_of(node, reading.steps)):
                return []
            terms += [term for term, _ in sums]
    products = filter(None, map(product_at, reading.trace.nodes))
    return [] if any(tables & product.weight.parameters for product in products) else sorted(tables)


def stacks_of(reading: Reading) -> list[Document]:
    stacks = reading.stacks
    return [
        {
            "width": stack.output.shape[-1],
            "input_rms": _rms(stack.sublayers[0].addition.fork),
            "embeddings": _own_tables(stack.sublayers[0].addition.fork, reading),
            "reads_previous": i > 0 and _reads(stack, stacks[i - 1]),
            "sublayers": [_sublayer(sublayer) for sublayer in stack.sublayers],
        }
        for i, stack in enumerate(stacks)
    ]


def _completed(uses: list[Use], tensor: Tensor) -> Iterator[Use]:
    """Experts that no token chose have the roles of those beside them in one tensor."""
    ranged = [use for use in uses if use.rows]
    covered = [row for use in ranged for a, b in use.rows or () for row in range(a, b)]
    axes = {use.axis for use in ranged}
    is_exact = len(axes) == 1 and len(set(covered)) == len(covered) == tensor.shape[axes.pop() or 0]
    roles = {use.role for use in uses}
    if is_exact and len(ranged) == len(uses) or not any(use.shape for use in uses):
        for use in uses:
            yield replace(use, axis=None, rows=None) if len(uses) == 1 else use
    elif len(roles) == 1 and not ranged:
        yield uses[0]
    elif roles == {"ffn", "ffn_gate"} and not ranged:
        yield next(use for use in uses if use.role == "ffn")
    else:
        yield Use(uses[0].name, "unknown")


def _parts(tensor: Tensor, use: Use) -> list[tuple[Tensor, int | None]]:
    """Stacked experts are judged one by one."""
    if not use.role.startswith("ffn") or tensor.dim() != 3 or use.axis == 0 or 1 in tensor.shape:
        return [(tensor, use.axis)]
    return [(expert, use.axis and use.axis - 1) for expert in tensor.detach()]


def tensors_of(model: nn.Module, reading: Reading, measured: bool) -> list[Document]:
    uses: dict[str, dict[Use, None]] = defaultdict(dict)
    places: dict[str, dict[tuple[int, int], None]] = defaultdict(dict)
    for s, stack in enumerate(reading.stacks):
        for k, sublayer in enumerate(stack.sublayers):
            for use in sublayer.uses:
                uses[use.name][use] = places[use.name][s, k] = None
    found = []
    for name, tensor in model.named_parameters():
        own = list(uses[name]) or [reading.reached.get(name, Use(name, "unreached"))]
        owners = {name[:i] for i, letter in enumerate(name) if letter == "."}
        for use in _completed(own, tensor):
            rows = list(use.rows) if use.rows else None
            found.append(
                {
                    "name": name,
                    "role": use.role,
                    "stored_shape": list(tensor.shape),
                    "trained": tensor.requires_grad,
                    "in_layer": bool(places[name]) or not reading.layers.isdisjoint(owners),
                    "places": list(places[name]),
                    "shape": use.shape,
                    "axis": use.axis,
                    "rows": rows,
                    "gain": None if use.gain is None else _known(use.gain),
                    "moments": [
                        _moments(views_of(*part, rows)) for part in _parts(tensor, use) if measured
                    ],
                }
            )
    return found


def observation(model: nn.Module, reading: Reading, measured: bool = False) -> Document:
    return {
        "stacks": stacks_of(reading),
        "tensors": tensors_of(model, reading, measured),
        "puzzles": reading.puzzles,
        "finite": reading.trace.is_finite,
    }


def inspection(model: nn.Module, reading: Reading) -> Result:
    return call("torch.inspect", {}, (), observation(model, reading))
