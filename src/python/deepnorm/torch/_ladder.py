"""Gathers trials as the points that the C++ library judges."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._call import Result, as_json, progress
from .._core import InputError, probe_report
from ._observation import inspection
from ._probe import Loss, Optimizers, Trial, learning_rates, listed, stack_ends, trial
from ._reading import read
from ._running import Example, random_state_kept, runnable
from ._trace import trace


def _point(layers: int, found: Result, trials: list[Trial], rate: float) -> dict[str, Any]:
    def similarities(stack: int) -> list[float]:
        return [s for each in trials if math.isfinite(s := each.similarities[stack])]

    shares = [stack["branch_share"] for stack in found["stacks"]]
    return {
        "layers": max(found["N"] or 0, found["M"] or 0) or layers,
        "N": found["N"],
        "M": found["M"],
        "sublayers": sum(stack["sublayers"] for stack in found["stacks"]) or None,
        "branch_share": min((share for share in shares if share is not None), default=None),
        "moved_share": max(each.moved_share for each in trials),
        "trials": [each.move / rate for each in trials],
        "larger_step_trials": [each.larger_move / rate for each in trials],
        "token_similarity": similarities(-1),
        "encoder_token_similarity": similarities(0) if len(trials[0].similarities) > 1 else None,
    }


def _is_first_step_of_all(model: nn.Module, optimizers: list[Optimizer]) -> bool:
    """The rule for the starting rate knows no later step, and no frozen matrix."""
    held = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}  # May be sinusoids.
    is_all = all(p in held and p.requires_grad for p in model.parameters() if p not in tables)
    return is_all and not any(each.state for each in optimizers)


def ladder(
    command: str,
    make: Callable[[int], tuple[nn.Module, Optimizers]],
    example: Example,
    depths: Sequence[int],
    trials: int,
    loss: Loss | None,
    seed: int,
) -> Result:
    points: list[dict[str, Any]] = []
    rate, operations, done = 0.0, 0, 0
    with progress() as show:
        for layers in depths:
            measured = []
            for index in range(trials):
                own_seed = hash((seed, layers, index)) % 2**63
                with random_state_kept(own_seed):
                    made = make(layers)
                if not isinstance(made, tuple | list) or len(made) != 2:
                    raise InputError("make must return a model and its optimizer.")
                model, optimizers = runnable(made[0]), listed(made[1])
                if index == 0:
                    reading = read(trace(model, example))
                    found = inspection(model, reading)
                    if len(reading.trace.nodes) <= operations:
                        raise InputError(f"make({layers}) is no deeper than the model before it.")
                    operations = len(reading.trace.nodes)
                    puzzles = read(trace(model, example, model.training, gradients=True)).puzzles
                    is_cut = any(cause == "no_gradient" for cause, _ in puzzles)
                # One rate for the whole ladder, so that a rate that falls with depth counts.
                rate = rate or max(
                    own / (group.get("lr_multiplier") or 1)
                    for each in optimizers
                    for group, own in zip(each.param_groups, learning_rates(each), strict=True)
                )
                if not rate > 0:
                    raise InputError("the optimizer's learning rate is 0.")
                measured.append(trial(model, optimizers, example, reading, loss, own_seed + 1))
                done += layers
                show(done / (trials * sum(depths)))
            points.append(_point(layers, found, measured, rate) | {"gradient_is_cut": is_cut})
    watched = "the last stack's output" if stack_ends(reading) else "the model's output"
    about = (
        f"{' and '.join(type(each).__name__ for each in optimizers)} at lr {rate:g}, on {watched}"
    )
    document = {"name": type(model).__name__, "about": about, "points": points}
    if _is_first_step_of_all(model, optimizers):
        document["optimizer"] = "+".join(sorted({type(each).__name__ for each in optimizers}))
    return Result(probe_report(command, as_json(document)))
