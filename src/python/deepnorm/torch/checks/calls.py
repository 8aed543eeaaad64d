"""The checks as users call them."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from numbers import Integral, Real
from typing import Any

from torch import Tensor, nn

from ... import _core
from ..._call import Result, as_json, flags_of, logger
from ..._core import InputError
from .._running import (
    Example,
    collector_paused,
    is_distributed,
    is_sharded,
    named_parameters,
    runnable,
    unwrapped,
)
from ..optimizers import guard
from ..planning.saved import Plan, loaded, parameters_of, refuse_beside_plan
from ..structure.observation import Document, inspection
from ..structure.reading import read
from ..tracing.trace import trace
from .audit import (
    Verdict,
    observed,
    rehearsal_of,
    result_of,
    result_of_all,
    skip_rehearsal,
)
from .findings import Findings
from .ladder import ladder
from .optimizer import check_groups, check_settings
from .outputs import Loss, require_loss
from .ranks import AllRanks, Ranks
from .rehearsal import Launch
from .sharded import reshard
from .twin import Optimizers, listed, listed_schedulers
from .weightless import is_weightless, read_weightless


@collector_paused()
def inspect(model: nn.Module, example: Example) -> Result:
    """Finds the stacks, each sublayer's norm sites and multipliers, and each matrix's role."""
    model = unwrapped(model)
    if is_weightless(model):
        return inspection(model, read_weightless(model, example))
    return inspection(model, read(trace(runnable(model), example)))


def _launch(
    model: nn.Module,
    example: Example,
    optimizer: Optimizers | None,
    scheduler: Any,
    loss: Loss | None,
    causal: bool | None,
) -> Launch:
    require_loss(loss)
    if causal is not None and not isinstance(causal, bool):
        raise InputError(f"causal is {causal!r}. Give True, False or None.")
    optimizers = [] if optimizer is None else listed(optimizer)
    return Launch(
        model, example, optimizers, listed_schedulers(scheduler, optimizers), loss, causal
    )


def audit(
    model: nn.Module,
    example: Example,
    *,
    plan: Plan | None = None,
    optimizer: Optimizers | None = None,
    scheduler: Any = None,
    weights: bool = True,
    rehearse: bool = True,
    loss: Loss | None = None,
    causal: bool | None = None,
    collective: bool = False,
    strict: bool = False,
    lr: float | None = None,
    steps_like: str | None = None,
    **settings: Any,
) -> Result:
    """Checks the forward pass in both modes, the fresh weights and the optimizer, and diagnoses.

    It judges by a plan, or else by `plan`'s keywords. `weights=False` leaves the weights out, as
    for a resumed run, and with `rehearse=False` it serves a model on the meta device.
    `lr` is the rate that the multipliers apply to, by default that of the parameters outside the
    layers. What it cannot judge is inconclusive, such as a norm whose ε is over 0.02.

    With `collective=True` every rank must call it, and all get one verdict. It gathers one tensor
    at a time, and is inconclusive if only some ranks raise. Otherwise it waits for no other rank,
    and of a sharded model it sees only the optimizer.
    """

    def check(ranks: Ranks) -> Verdict:
        inner, saved = unwrapped(model), None if plan is None else loaded(plan)
        if saved is not None:
            refuse_beside_plan(settings)
            parameters_of(inner, saved)
        if lr is not None and not (isinstance(lr, Real | Tensor) and 0 < float(lr) < math.inf):
            raise InputError(f"lr is {lr!r}. Give a positive number.")
        launch, found = _launch(inner, example, optimizer, scheduler, loss, causal), Findings()
        launch.ranks = ranks
        reshard(inner)
        parameters, reading = named_parameters(inner), None
        has_values = not is_weightless(inner)
        if not has_values and (weights or rehearse):
            found.doubt(
                "The model is on the meta device, so it has no weights to judge or to step. To "
                "judge the rest, give weights=False and rehearse=False."
            )
        is_apart = not ranks.are_many and any(map(is_sharded, parameters.values()))
        if saved is not None and has_values and is_apart:
            seen: Document = {
                "frozen": [name for name, p in parameters.items() if not p.requires_grad]
            }
            found.skip("forward", "the forward pass")
        else:
            seen, reading = observed(launch, weights and has_values)
        if reading and not rehearse and reading.trace.cut_off is None:
            found.skip("gradients", "the gradients")
            seen["unseen"].append("gradients")
        if not (weights and has_values and reading):
            found.skip("weights", "the weights")
        seen["has_optimizer"] = bool(launch.optimizers)
        with ExitStack() as files:
            assessment = _core.assess(
                as_json(seen),
                plan=None if saved is None else saved.parsed,
                recipe=flags_of(settings, files),
                strict=bool(strict),
                is_applied=guard.has_absorbed(inner),
            )
        held = check_groups(launch, parameters, (saved or seen)["tensors"], found)
        check_settings(held, parameters, saved, assessment, lr and float(lr), steps_like, found)
        rehearsed = None
        if rehearse and has_values and reading:
            pause.close()  # The steps may leave large tensors in cycles.
            rehearsed = rehearsal_of(
                launch, reading, seen, assessment.looks_trained or not weights, found
            )
        else:
            skip_rehearsal(launch, found)
        return Verdict(assessment, found, rehearsed)

    with ExitStack() as pause:
        pause.enter_context(collector_paused())
        if collective and is_distributed():
            result = result_of_all(everyone := AllRanks(), lambda: check(everyone))
        else:
            result = result_of(check(Ranks()))
    for kind, text in result.messages:
        logger.warning("%s: %s", kind, text)
    return result


def diagnose(
    model: nn.Module,
    example: Example,
    optimizer: Optimizers | None = None,
    loss: Loss | None = None,
    causal: bool | None = None,
    *,
    scheduler: Any = None,
) -> Result:
    """Rehearses a few real steps at the schedule's peak, judges them, and puts everything back.

    It needs no scheme. `loss` takes the model's output. `causal=True` says that no output may
    depend on a later token, which is otherwise checked only if the attention has such a mask.
    `scheduler` shows the peak, where that is not the groups' `initial_lr` or `max_lr`.

    A model counts as trained if its optimizer has stepped, or its weights look so. Of several
    heads, only the first must predict the next token.
    """
    model, found = runnable(model), Findings()
    launch = _launch(model, example, optimizer, scheduler, loss, causal)
    seen, reading = observed(launch, both_modes=False)
    seen["has_optimizer"] = bool(launch.optimizers)
    assessment = _core.assess_without_scheme(as_json(seen))
    check_groups(launch, named_parameters(model), seen["tensors"], found)
    rehearsed = rehearsal_of(launch, reading, seen, assessment.looks_trained, found)
    return result_of(Verdict(assessment, found, rehearsed), is_diagnosis=True)


def measure(
    model: nn.Module,
    optimizer: Optimizers,
    example: Example,
    *,
    loss: Loss | None = None,
    seed: int = 0,
) -> Result:
    """How far one step moves the last stack's output, for each unit of learning rate.

    `loss` takes the model's output. Without it, the output's own `loss` is used, or else the
    simulator's, on random labels. The step is taken on a float32 copy.
    """
    return ladder("measure", lambda _: (model, optimizer), example, [(1,)], 1, loss, seed)


def verify(
    make: Callable[..., tuple[nn.Module, Optimizers]],
    example: Example,
    *,
    depths: Sequence[int] | None = None,
    sizes: Sequence[tuple[int, int]] | None = None,
    trials: int = 4,
    loss: Loss | None = None,
    seed: int = 0,
) -> Result:
    """Measures fresh models and their optimizers over a ladder, and judges the rates by kind.

    It calls `make(layers)` for `depths`, by default 6 to 48, or `make(layers, width)` for `sizes`.
    """
    if not callable(make) or isinstance(make, nn.Module):
        raise InputError("make must be a function that returns a model and its optimizer.")
    if depths is not None and sizes is not None:
        raise InputError("give depths or sizes, and not both.")
    try:
        rungs = {(each,) for each in ((6, 12, 24, 48) if depths is None else depths)}
        own: set[Any] = rungs if sizes is None else {(layers, width) for layers, width in sizes}
    except (TypeError, ValueError):
        own = set()
    numbers = [trials, *(number for size in own for number in size)]
    if (
        len(own) < 2
        or not all(isinstance(n, Integral) and int(n) > 0 for n in numbers)
        or trials < 2
    ):
        raise InputError(
            "verify needs a list of two depths or more, or of (layers, width) as sizes, and two "
            "trials or more, all as positive whole numbers."
        )
    ordered = sorted(tuple(map(int, size)) for size in own)
    return ladder("verify", make, example, ordered, int(trials), loss, seed)
