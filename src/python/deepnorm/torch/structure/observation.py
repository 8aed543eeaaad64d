"""Writes what was read of a model as data/schemas/observation.schema.json has it."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ..._call import Result, as_json
from ..._core import inspect
from .._running import named_parameters, plain_name
from .._values import alignment, known, moments, repeats, views_of, whole
from ..tracing.keeper import storage_of
from .branch import State, Use, reaches
from .carriers import branch_carriers, linear_in
from .ends import input_rms, tables_under
from .reading import Reading, Stack, Sublayer, inner_factor
from .roles import is_homogeneous, logit_scale

Document = dict[str, Any]
SITES = ("input", "inner", "output", "sum")


def _sublayer(sublayer: Sublayer, reading: Reading) -> Document:
    reader, steps = sublayer.reader, reading.steps
    branches = reader.branches
    attention = next((branch for branch in branches if branch.values), None)
    learned = (step for node in reader.tail_nodes if (step := steps[node]) and step.multiplier)
    inner = [factor for branch in branches if (factor := inner_factor(branch)) != 1]
    return {
        "module": sublayer.module,
        "branches": sublayer.branches or ["other"],
        "norm_sites": [site for site in SITES if site in sublayer.sites],
        "alpha": known(sublayer.alpha),
        "branch_multiplier": known(sublayer.branch),
        "input_multiplier": known(sublayer.input),
        "inner_multiplier": known(inner[0]) if inner else 1,
        "has_layer_scale": any(step.kind == "scale" and step.factor != 1 for step in learned),
        "branch_carriers": branch_carriers(reader),
        "input_carriers": linear_in(sublayer.entries, reader),
        "homogeneous": not reader.loose_ends and all(is_homogeneous(b, steps) for b in branches),
        "epsilon": sublayer.epsilon,
        "causal": attention.attention.is_causal if attention and attention.attention else None,
        "head_size": attention.values[-1].shape[-1] if attention else 0,
        "logit_scale": logit_scale(attention, steps) if attention else None,
        "qk_norm": any(branch.norms & {State.QUERY, State.KEY} for branch in branches),
    }


def _reads(stack: Stack, lower: Stack) -> bool:
    """Whether its cross-attention takes the lower stack's output."""
    end = lower.sublayers[-1].addition.end
    return any(
        reaches(product.data, end)
        for sublayer in stack.sublayers
        for branch in sublayer.reader.branches
        for product, states in branch.products.items()
        if branch.kind == "cross" and State.VALUE in states
    )


def _stack(index: int, reading: Reading) -> Document:
    stack = reading.stacks[index]
    first = stack.sublayers[0].addition
    tied = [
        {"table": name, "multiplier": known(factor)}
        for product, factor in stack.heads.items()
        for name in product.weight.parameters
        if reading.reached[name].role == "embedding"
    ]
    return {
        "width": stack.output.shape[-1],
        "input_rms": known(input_rms(first, reading.steps)),
        "embeddings": tables_under(first.fork, reading.steps),
        "last_norm": stack.last_norm,
        "tied_head": tied[0] if tied else None,
        "reads_previous": index > 0 and _reads(stack, reading.stacks[index - 1]),
        "sublayers": [_sublayer(sublayer, reading) for sublayer in stack.sublayers],
    }


def _completed(uses: list[Use], tensor: Tensor) -> Iterator[Use]:
    """Experts that no token chose have the roles of those beside them in one tensor."""
    ranged = [use for use in uses if use.rows]
    spans = sorted(span for use in ranged for span in use.rows or ())
    axes = {use.axis for use in ranged}
    is_exact = (
        len(axes) == 1
        and all(a[1] <= b[0] for a, b in pairwise(spans))
        and sum(b - a for a, b in spans) == tensor.shape[axes.pop() or 0]
    )
    roles = {use.role for use in uses}
    if is_exact and len(ranged) == len(uses) or not any(use.shape for use in uses):
        for use in uses:
            yield use._replace(axis=None, rows=None) if len(uses) == 1 else use
    elif len(roles) == 1 and not ranged:
        yield uses[0]
    elif roles == {"ffn", "ffn_gate"} and not ranged:
        yield next(use for use in uses if use.role == "ffn")
    else:
        yield Use(uses[0].name, "unknown")


def _experts(tensor: Tensor, use: Use) -> list[list[Tensor]]:
    """The use's views of the tensor. Stacked experts are judged one by one."""
    if not use.role.startswith("ffn") or tensor.dim() != 3 or use.axis == 0 or 1 in tensor.shape:
        return [views_of(tensor, use.axis, use.rows)]
    return [views_of(expert, use.axis and use.axis - 1, use.rows) for expert in tensor]


def _overlapping(parameters: dict[str, nn.Parameter]) -> set[str]:
    """Parameters that are two objects over the same memory."""
    spans = defaultdict(list)
    for name, p in parameters.items():
        last = sum((n - 1) * step for n, step in zip(p.shape, p.stride(), strict=True))
        spans[storage_of(p)].append((p.storage_offset(), p.storage_offset() + last, name))
    pairs = (zip(own, own[1:], strict=False) for own in map(sorted, spans.values()))
    return {name for own in pairs for a, b in own if b[0] <= a[1] for name in (a[2], b[2])}


def aliases_of(model: nn.Module) -> dict[Tensor, list[str]]:
    """A tied parameter's names after the first."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(plain_name(name))
    return {parameter: own[1:] for parameter, own in names.items()}


def _tensors(model: nn.Module, reading: Reading, measured: bool) -> Iterator[Document]:
    uses: dict[str, dict[Use, None]] = defaultdict(dict)
    places: dict[str, dict[tuple[int, int], None]] = defaultdict(dict)
    for s, stack in enumerate(reading.stacks):
        for k, sublayer in enumerate(stack.sublayers):
            for use in sublayer.uses:
                uses[use.name][use] = places[use.name][s, k] = None
    parameters, aliases = named_parameters(model), aliases_of(model)
    overlapping = _overlapping(parameters)
    layers = {plain_name(name + ".") for name in reading.layers}
    last_norms = {name for stack in reading.stacks for name in stack.last_norm or ()}
    for name, tensor in parameters.items():
        own = list(uses[name]) or [reading.reached.get(name, Use(name, "unreached"))]
        if name in last_norms and own[0].role == "outside":
            own = [Use(name, "shift")]
        owners = (name[: i + 1] for i, letter in enumerate(name) if letter == ".")
        is_in_layer = bool(places[name]) or not layers.isdisjoint(owners)
        is_reused = bool(places[name]) and name in reading.outside
        values = whole(tensor) if measured else tensor
        for use in _completed(own, tensor):
            experts = _experts(values, use) if measured else []
            yield {
                "name": name,
                "aliases": aliases[tensor],
                "role": use.role,
                "stored_shape": list(tensor.shape),
                "trainable": tensor.requires_grad,
                "in_layer": is_in_layer,
                "reused": is_reused or name in overlapping,
                "holds_tokens": name in reading.token_tables,
                "places": list(places[name]),
                "shape": use.shape,
                "axis": use.axis,
                "rows": use.rows,
                "acts_as": use.acts_as,
                "moments": [moments(views) for views in experts],
                "repeats": bool(experts and use.shape) and repeats(values),
                "alignment": alignment(experts[0]) if experts and use.shape else None,
            }


def observation(
    model: nn.Module, reading: Reading, measured: bool = False, with_tensors: bool = True
) -> Document:
    return {
        "schema": 1,
        "unseen": [] if measured else ["weights"],
        "stacks": [_stack(index, reading) for index in range(len(reading.stacks))],
        "tensors": list(_tensors(model, reading, measured)) if with_tensors else [],
        "puzzles": reading.puzzles,
        "finite": reading.trace.is_finite,
    }


def inspection(model: nn.Module, reading: Reading) -> Result:
    return Result(inspect(as_json(observation(model, reading))))
