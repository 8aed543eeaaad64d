"""Reads a model that is on the meta device."""

import math

import torch
from torch import Tensor, nn

from .._running import Example, named_parameters, plain_name, tensors_in
from ..structure.reading import Reading, read
from ..tracing.hollow import hollowed, on_first_that_runs, with_values
from ..tracing.trace import trace

CPU = torch.device("cpu")


def is_weightless(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def _read(model: nn.Module, example: Example, training: bool, like: dict[str, Tensor]) -> Reading:
    device = next((each.device for each in tensors_in(example)), CPU)
    with hollowed(model, device, like):
        reading = read(trace(model, example, training, gradients=training))
    reading.trace.is_finite = True  # Its values were made up.
    return reading


def _possible_multipliers(model: nn.Module, reading: Reading) -> dict[str, Tensor]:
    """Twos for each tensor that has no values and may scale a branch or the stream."""
    sublayers = [each for stack in reading.stacks for each in stack.sublayers]
    learned = {use.name for each in sublayers for use in each.uses if use.role == "layer_scale"}
    found: dict[str, Tensor] = {n: p for n, p in named_parameters(model).items() if n in learned}
    sizes = {1, *(stack.output.shape[-1] for stack in reading.stacks)}
    for prefix, module in model.named_modules():
        for key, value in (module._buffers | vars(module)).items():
            if isinstance(value, Tensor) and value.is_meta and value.numel() in sizes:
                found[plain_name(f"{prefix}.{key}".lstrip("."))] = value
    return {name: torch.full(each.shape, 2, device=CPU) for name, each in found.items()}


def read_weightless(model: nn.Module, example: Example, training: bool = False) -> Reading:
    reading, own = on_first_that_runs(
        lambda own: (_read(model, own, training, {}), own), with_values(example, CPU)
    )
    # A multiplier that follows a made-up value is not known.
    if twos := _possible_multipliers(model, reading):
        other = _read(model, own, training, twos)
        pairs = ([each for stack in r.stacks for each in stack.sublayers] for r in (reading, other))
        for a, b in zip(*pairs, strict=False):
            for key in "alpha", "branch", "input":
                if abs(getattr(a, key) - getattr(b, key)) > 0:
                    setattr(a, key, math.nan)
                    reading.puzzles.append(("valueless_multiplier", a.module))
    return reading
