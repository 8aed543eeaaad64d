"""Traces the model and its base, and lists their parameters side by side for the planner in C++."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..._core import InputError
from .._running import (
    Example,
    arguments,
    by_default_on,
    named_parameters,
    plain_name,
    runnable,
    tensors_in,
)
from .._values import alignment
from ..structure.observation import Document, aliases_of, observation
from ..structure.reading import read
from ..structure.uses import TensorUse, uses_of
from ..tracing.hollow import hollowed, on_first_that_runs, with_values
from ..tracing.trace import trace
from .matching import Nearest, Place, counterparts, kind_of, places_of


@dataclass
class Traced:
    seen: Document
    uses: dict[str, TensorUse]
    stream_width: int
    shapes: dict[str, torch.Size]

    def use_of(self, name: str) -> TensorUse:
        return self.uses[self.reached_like(name)]

    @cached_property
    def _nearest_reached(self) -> Nearest:
        return Nearest(name for name, use in self.uses.items() if use.fan_in)

    def reached_like(self, name: str) -> str:
        """An expert that got no token is used as those beside it are."""
        like = None if self.uses[name].fan_in else self._nearest_reached(name)
        return like if like and self.shapes[like] == self.shapes[name] else name

    def multipliers(self) -> list[Any]:
        keys = "alpha", "branch_multiplier"
        sublayers = (each for stack in self.seen["stacks"] for each in stack["sublayers"])
        return [
            [each[key] for each in sublayers for key in keys],
            [(use.multiplier, use.on_matrix) for use in self.uses.values()],
        ]


def traced(model: nn.Module, example: Example, measured: bool, is_named: bool) -> Traced:
    parameters = named_parameters(model)
    reading = read(trace(model, example))
    seen = observation(model, reading, measured)
    for tensor in seen["tensors"] if measured else ():
        # A block with no known roles and no gains would otherwise not show that it is trained.
        if tensor["role"] in ("unknown", "outside") and tensor["alignment"] is None:
            tensor["alignment"] = alignment([parameters[tensor["name"]].detach()])
    needs_ends = is_named or bool(reading.puzzles) or len(reading.stacks) != 1
    return Traced(
        seen, *uses_of(reading, parameters, needs_ends), {n: p.shape for n, p in parameters.items()}
    )


def _widened(example: Example, sizes: Sequence[tuple[int, int]]) -> Iterator[Example]:
    """The base's example with each of the model's own widths for its features."""
    given = dict(example) if isinstance(example, Mapping) else example
    for small, large in sizes:

        def widened(tensor: Tensor, old: int = small, new: int = large) -> Tensor:
            is_features = tensor.is_floating_point() and tensor.shape[-1:] == (old,)
            return (
                tensor[..., torch.arange(new, device=tensor.device) % old]
                if is_features
                else tensor
            )

        if any(t.is_floating_point() and t.shape[-1:] == (small,) for t in tensors_in(given)):
            yield tree_map_only(Tensor, widened, given)


def _traced_hollow(
    model: nn.Module, example: Example, base: nn.Module, like: Mapping[str, str], is_named: bool
) -> Traced:
    large, small = named_parameters(model), named_parameters(base)
    device = next(iter(small.values())).device
    pairs = (zip(small[like[name]].shape, p.shape, strict=True) for name, p in large.items())
    sizes = list(dict.fromkeys((a, b) for own in pairs for a, b in own if a != b))
    buffers = {kind_of(plain_name(name)): buffer for name, buffer in base.named_buffers()}
    values = {
        n: buffers[k]
        for name, _ in model.named_buffers()
        if (k := kind_of(n := plain_name(name))) in buffers
    }
    own_buffers = {plain_name(name): each for name, each in model.named_buffers()}
    scalars = {
        n: 2 * v
        for n, v in values.items()
        if own_buffers[n].is_meta and v.numel() == 1 and v.is_floating_point()
    }

    def run(own: Example, buffers: Mapping[str, Tensor]) -> Traced:
        with hollowed(model, device, buffers):
            return traced(model, own, False, is_named)

    try:
        found, other = on_first_that_runs(
            lambda own: (run(own, values), run(own, values | scalars) if scalars else None),
            example,
            _widened(example, sizes),
        )
    except InputError:
        with suppress(Exception), by_default_on(device):  # It may run with weights that it has.
            return traced(runnable(model), example, False, is_named)
        raise
    if other and other.multipliers() != found.multipliers():
        raise InputError(
            "a multiplier on a branch, a matrix or the logits is in a buffer, such as "
            f"{min(scalars)!r}, that has no value on the meta device. Make that buffer with "
            "device='cpu', or keep the number as a float."
        )
    return found


def _name_ends(one: Traced, globs: Sequence[str]) -> set[str]:
    """Marks the matrices that the user named, with their biases. Returns the globs that matched."""
    matched = {
        (n, g)
        for n in one.uses
        for g in globs
        if fnmatchcase(n, g) or fnmatchcase(n, g + ".weight")
    }
    biases = {name.removesuffix("weight") + "bias" for name, _ in matched}
    for name in one.uses.keys() & (biases | {name for name, _ in matched}):
        one.uses[name] = replace(one.uses[name], stream=one.uses[name].stream or 0, is_head=False)
    return {glob for _, glob in matched}


def _layers(one: Traced, places: Mapping[str, Place]) -> dict[int | None, set[Any]]:
    """For each stream, what writes to it: the items of lists, and the slices of banks."""
    layers: dict[int | None, set[Any]] = defaultdict(set)
    for name in one.uses:
        use, (before, number, _) = one.use_of(name), places[name]
        if use.stream is not None and number is not None:
            layers[use.stream].add((before, number))
        elif use.stream is not None and len(set(use.offsets)) > 1:
            layers[use.stream] |= {("", n) for n in range(len(set(use.offsets)))}
    return layers


def _layers_without_end(one: Traced, places: Mapping[str, Place], is_named: bool) -> list[str]:
    """Those of two matrices or more that write to no stream, or to another than the first layer."""
    matrices = defaultdict(list)
    streams: dict[tuple[str, int], set[int | None]] = defaultdict(set)
    for name in one.uses:
        use, (before, number, _) = one.use_of(name), places[name]
        if number is not None and use.fan_in > 1 and len(one.shapes[name]) > 1:
            matrices[before, number].append(name)
            streams[before, number] |= {use.stream} - {None}
    first: dict[str, set[int | None]] = {}
    return [
        f"{before}{number}"
        for (before, number), own in streams.items()
        if (not own and len(matrices[before, number]) > 1)
        or (own and not is_named and len(own | first.setdefault(before, own)) > 1)
    ]


def _matched(model: nn.Module, base: nn.Module) -> tuple[dict[str, str], dict[str, Place]]:
    large, small = named_parameters(model), named_parameters(base)
    aliases, small_aliases = aliases_of(model), aliases_of(base)
    # A head that the base ties to its embeddings may have its own values in the model.
    owners = {
        alias: name for name, p in small.items() for alias in small_aliases[p] if alias in large
    }
    every = small | {alias: small[name] for alias, name in owners.items()}
    places = places_of(list(dict.fromkeys([*large, *every])))
    like = {name: owners.get(own, own) for name, own in counterparts(large, every, places).items()}
    for name, own in like.items():
        if aliases[large[name]] and not small_aliases[small[own]]:
            raise InputError(
                f"{name!r} is tied in the model and not in the base, so it has no tuned settings "
                "for both uses. Tie it in the base too."
            )
    if lost := {kind_of(name) for name in small} - {kind_of(own) for own in like.values()}:
        raise InputError(f"the model has no {min(lost)!r}, which the base has.")
    return like, places


def comparison(
    model: nn.Module,
    example: Example,
    base: nn.Module | None,
    last_matrices: Sequence[str],
    measured: bool,
) -> Document:
    given = arguments(example)  # It raises for one that no model could take.
    tuned = runnable(model if base is None else base)
    device = next((p.device for p in tuned.parameters()), torch.device("cpu"))
    if any(each.is_meta for each in tensors_in(given)):
        example = with_values(example, device)
    if base is None:
        like = {name: name for name in named_parameters(model)}
        places = places_of(list(like))
    else:
        like, places = _matched(model, tuned)
    with by_default_on(
        device if torch.get_default_device().type == "meta" else torch.get_default_device()
    ):
        small = traced(tuned, example, measured or base is not None, bool(last_matrices))
        large = (
            small
            if base is None
            else _traced_hollow(model, example, tuned, like, bool(last_matrices))
        )
    _name_ends(small, last_matrices)
    if idle := set(last_matrices) - _name_ends(large, last_matrices):
        raise InputError(f"in last_matrices, {min(idle)!r} matches no parameter's whole name.")
    layers, pairs = (_layers(small, places), _layers(large, places)), []
    for name in like:
        own = name if base is None else small.reached_like(like[name])
        old, new = small.use_of(own), large.use_of(name)
        pairs.append(
            {
                "name": name,
                "like": own,
                "kind": kind_of(own),
                "layer": places[name].number,
                "layers": [len(each.get(new.stream or 0, ())) for each in layers],
                "fan_in": [old.fan_in, new.fan_in if old.fan_in else 0],
                "multiplier": [old.multiplier, new.multiplier],
                "on_matrix": new.on_matrix / old.on_matrix,
                "sliced": 1 < len(set(new.offsets)) == len(new.offsets),
                "looked_up": new.is_looked_up,
                "head": new.is_head,
                "depthwise": new.is_depthwise,
                "writes_stream": new.stream is not None,
            }
        )
    counts = [
        {(places[name].before, places[name].number) for name in each.uses}
        for each in (small, large)
    ]
    return {
        "model": large.seen,
        "base": None if base is None else small.seen,
        "pairs": pairs,
        "stream_widths": [small.stream_width, large.stream_width],
        "named_ends": bool(last_matrices),
        "layers_without_end": _layers_without_end(large, places, bool(last_matrices)),
        "depth_differs": {c for c in counts[0] ^ counts[1] if c[1] is not None} != set(),
    }
