"""Multipliers that a forward hook puts on a module's output, and how to fold them away."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._core import InputError
from ._branch import Reader
from ._reading import Reading, Sublayer
from ._rows import product_at
from ._steps import Steps, gain_of
from ._stream import live_nodes, terms_of
from ._trace import Node, storage_of

#: A buffer, so that it is in every checkpoint, and a model that lacks it refuses to load one.
BUFFER = "deepnorm_multiplier"
FOLDS = "_deepnorm_folds"


@dataclass(frozen=True)
class Site:
    """A module whose output can be scaled."""

    module: str
    #: The parameters that could take the factor instead, with the gain as it acts for a norm's.
    folds: tuple[tuple[str, float | None], ...]


def _scale_output(module: nn.Module, _args: object, output: Any) -> Any:
    factor = getattr(module, BUFFER)
    if isinstance(output, Tensor):
        return output * factor
    values = [output[0] * factor, *output[1:]]
    return output._make(values) if hasattr(output, "_make") else type(output)(values)


def _require_multiplier(
    module: nn.Module, state: Mapping[str, Tensor], prefix: str, *rest: Any
) -> None:
    """Errors are raised even under strict=False, which passes over missing keys."""
    loaded = {p for name, p in module.named_parameters() if prefix + name in state}
    for name, part in module.named_modules(prefix=prefix.rstrip(".")):
        key = f"{name}.{BUFFER}".lstrip(".")
        weights = {
            weight
            for owner, own, _ in getattr(part, FOLDS, ())
            # Pruning and weight norm store a weight under other names.
            for weight in (
                [getattr(owner, own)] if own in owner._parameters else owner.parameters()
            )
        }
        if key not in state and weights & loaded:
            rest[-1].append(
                f"The checkpoint has no {key}: its weights are folded, or were not trained with "
                "this multiplier. Load it into the plain model."
            )
            return


@cache
def _marked(stock: type) -> type:
    """torch.compile looks at a module's class and not its hooks, and would reuse a stock graph."""

    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _blank, (stock,), module.__getstate__()

    return type(stock.__name__, (stock,), {"__reduce_ex__": reduce, "__module__": stock.__module__})


def _blank(stock: type) -> object:
    return object.__new__(_marked(stock))


def _folds(
    nodes: Iterable[Node], reader: Reader, steps: Steps
) -> list[tuple[str, float | None]] | None:
    """The parameters in which these nodes of a tail, or of an input's line, are linear."""
    found: list[tuple[str, float | None]] = []
    stack, seen = list(nodes), set()
    while stack:
        node = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        step, product = steps[node], product_at(node)
        if not node.is_active:
            found += [(name, None) for name in node.parameters]
        elif node is reader.addition.fork or any(node is end for end, _ in reader.loose_ends):
            return None
        elif step:
            found += [(name, None) for name in (step.addend.parameters if step.addend else ())]
            if step.kind not in ("norm", "gain"):
                stack.append(step.source)
            elif step.multiplier and step.multiplier.parameters:
                found += [(name, gain_of(step).mean) for name in step.multiplier.parameters]
            else:
                return None
        elif product:
            stack += [operand for operand in node.inputs if operand is not product.data]
        else:
            is_sum = node.name != "mul"
            stack += [
                x for x in node.inputs if x in reader.tail_nodes or is_sum and not x.is_active
            ]
    return found


def _site(node: Node, allowed: set[Node], sublayer: Sublayer, reading: Reading) -> Site | None:
    """The innermost module that returns the node, and in its other calls only others like it."""
    for module in node.returned_by:
        if allowed.issuperset(reading.trace.calls[module]):
            folds = _folds([node], sublayer.reader, reading.steps)
            return Site(module, tuple(folds)) if folds else None
    return None


def _branch_sites(sublayer: Sublayer, allowed: set[Node], reading: Reading) -> list[Site] | None:
    """Modules such that each path from a last matrix to the sum leaves exactly one."""
    addition, steps = sublayer.addition, reading.steps

    def below(node: Node) -> list[Site] | None:
        if node is addition.fork or not node.is_active:
            return None if node.parameters and node is not addition.fork else []
        step = steps[node]
        terms = terms_of(node, steps)
        site = None if node in addition.skip else _site(node, allowed, sublayer, reading)
        # The deepest one is nearest to the weights, and is never a dropout that others share.
        deeper = (
            [below(term) for term, _ in terms] if terms and not (step and step.addend) else [None]
        )
        if None in deeper or (site and len(deeper) > 1):
            return [site] if site else None
        return [each for sites in deeper for each in sites or []]

    return below(addition.end)


def _input_sites(sublayer: Sublayer, allowed: set[Node], reading: Reading) -> list[Site] | None:
    sites = []
    for entry in sublayer.entries:
        line = [node for node, _ in reading.steps.line(entry, sublayer.addition.fork)]
        found = (_site(node, allowed, sublayer, reading) for node in reversed(line))
        site = next(filter(None, found), None)
        if site is None:
            return None
        sites.append(site)
    return list(dict.fromkeys(sites))


def sites_of(reading: Reading) -> list[dict[str, list[Site] | None]]:
    """For every sublayer: where its "branch" and its "input" can be scaled."""
    sublayers = [sublayer for stack in reading.stacks for sublayer in stack.sublayers]
    tails = {node for s in sublayers for node in s.reader.tail_nodes - s.addition.skip}
    heads = {
        node
        for s in sublayers
        for entry in s.entries
        for node, _ in reading.steps.line(entry, s.addition.fork)
    }
    return [
        {"branch": _branch_sites(s, tails, reading), "input": _input_sites(s, heads, reading)}
        for s in sublayers
    ]


def factors(
    sites: list[dict[str, list[Site] | None]], corrections: list[dict[str, float]]
) -> dict[Site, float]:
    """One for each site that needs a hook. Sublayers may share a module."""
    wanted: dict[str, float] = {}
    folds: dict[str, dict[str, float | None]] = {}
    for own, correction in zip(sites, corrections, strict=True):
        for part, factor in correction.items():
            for site in own[part] or ():
                if not math.isclose(wanted.setdefault(site.module, factor), factor, rel_tol=1e-6):
                    raise InputError(
                        f"{site.module!r} serves sublayers that need different multipliers. "
                        "Nothing is changed. Write the multipliers in forward."
                    )
                folds.setdefault(site.module, {}).update(site.folds)
    # A hook whose factor is 1 lets fold see a weight that it shares with one whose factor is not.
    scaled = {name for module, factor in wanted.items() if factor != 1 for name in folds[module]}
    return {
        Site(module, tuple(folds[module].items())): factor
        for module, factor in wanted.items()
        if scaled.intersection(folds[module])
    }


def other_matrices(reading: Reading) -> set[str]:
    """Those that are used other than at the end of a branch."""
    readers = (sublayer.reader for stack in reading.stacks for sublayer in stack.sublayers)
    last = {branch.last.node for reader in readers for branch in reader.branches}
    products = (product_at(node) for node in live_nodes(reading.trace) if node not in last)
    return {name for product in products if product for name in product.weight.parameters}


def owners_of(model: nn.Module) -> dict[Tensor, list[str]]:
    """A tied parameter has several names."""
    names = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, False, remove_duplicate=False):
            names[parameter].append(name)
    return names


def _nearest(names: list[str], module: str) -> list[str]:
    shared = [len(os.path.commonprefix([name.split("."), module.split(".")])) for name in names]
    return [name for name, length in zip(names, shared, strict=True) if length == max(shared)]


def multiply(
    model: nn.Module, site: Site, factor: float, owners: dict[Tensor, list[str]], reused: set[str]
) -> None:
    module = model.get_submodule(site.module)
    if BUFFER in module._buffers:
        getattr(module, BUFFER).mul_(factor)
        return
    folds, paths = [], [site.module.split(".")]
    for name, gain in site.folds:
        like = model.get_parameter(name)
        own, *rivals = _nearest(owners[like], site.module)
        path, _, key = own.rpartition(".")
        paths.append(own.split(".")[:-1])
        # fold itself sees a tie between modules, which the user can still undo.
        is_foldable = not rivals and (len(owners[like]) > 1 or name not in reused)
        offset = 0 if gain is None else round(gain - float(like.float().mean()))  # The 1 of 1 + w.
        # Found through its module, since loading and casting may replace a parameter.
        folds.append((model.get_submodule(path), key, offset if is_foldable else None))
    setattr(module, FOLDS, folds)
    dtype = torch.promote_types(like.dtype, torch.float32)
    module.register_buffer(BUFFER, torch.tensor(factor, dtype=dtype, device=like.device))
    module.register_forward_hook(_scale_output)
    stock: type = type(module)
    module.__class__ = _marked(stock)
    # A hook sees only its own module's keys, and the weights may be beside the multiplier.
    holder = model.get_submodule(".".join(os.path.commonprefix(paths)))
    holder.register_load_state_dict_pre_hook(_require_multiplier)


def _overlaps(a: Tensor, b: Tensor) -> bool:
    def end(tensor: Tensor) -> int:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _changes(model: nn.Module) -> dict[Tensor, tuple[float, int]]:
    """The factor and the offset that each parameter takes, if that keeps the model's function."""

    def refuse(name: str, reason: str) -> NoReturn:
        raise InputError(f"{name!r} cannot be folded: {reason}. Nothing is changed.")

    changes: dict[Tensor, tuple[float, int]] = {}
    folded = set()
    for name, module in model.named_modules():
        for owner, key, offset in getattr(module, FOLDS, ()):
            if key not in owner._parameters:
                refuse(name, f"its {key} is computed, as by weight norm or pruning. Remove that")
            if offset is None:
                refuse(name, f"its {key} also serves without the multiplier. Keep the hook")
            change = float(getattr(module, BUFFER)), offset
            if changes.setdefault(owner.get_parameter(key), change) != change:
                refuse(name, f"its {key} is also used with another multiplier. Untie them")
            folded.add((owner, key))
    by_storage = defaultdict(list)
    for parameter, (factor, _) in changes.items():
        if factor != 1:
            by_storage[storage_of(parameter)].append(parameter)
    for name, module in model.named_modules():
        for key, own in module.named_parameters(recurse=False, remove_duplicate=False):
            for scaled in by_storage[storage_of(own)]:
                if _overlaps(own, scaled) and not (own is scaled and (module, key) in folded):
                    refuse(name, f"its {key} is tied to a weight that is scaled. Untie them")
    return changes


@torch.no_grad()
def fold(model: nn.Module) -> None:
    for parameter, (factor, offset) in _changes(model).items():
        parameter.mul_(factor).add_(offset * (factor - 1))
    for module in model.modules():
        if BUFFER in module._buffers:
            getattr(module, BUFFER).fill_(1)  # An earlier state_dict shares it, as it does weights.
            delattr(module, BUFFER)
            delattr(module, FOLDS)
            if type(module) is _marked(stock := type(module).__bases__[0]):
                module.__class__ = stock
        for hooks in (module._forward_hooks, module._load_state_dict_pre_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "hook", hook) in (_scale_output, _require_multiplier):
                    del hooks[key]
