"""Carries a tuned small PyTorch model to a large one, and checks that by running it.

    import deepnorm.torch as dn

    plan = dn.plan(large, example, base=small, base_optimizer=small_optimizer)
    dn.apply(large, plan)
    optimizer = dn.optimizer(torch.optim.AdamW, large, plan)
    assert dn.audit(large, example, plan=plan, optimizer=optimizer)["verdict"] == "pass"

`example` is what the model is called with: a tensor, a tuple of arguments, or a dict of keywords.
Only `apply`, and `fold` with a checkpoint, change the model.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from .._call import Result
from .._core import InputError
from ._running import Example, collector_paused, plain_name, runnable, unwrapped
from .checks.calls import audit, diagnose, inspect, measure, verify
from .checks.sweep import sweep
from .checks.twin import Optimizers, listed
from .optimizers import building, following, guard
from .optimizers.resuming import guard_distributed_checkpoints
from .optimizers.trainer import attach
from .planning import migration
from .planning.plan import made
from .planning.saved import Loaded, Plan, is_plan, loaded, parameters_of, refuse_beside_plan
from .planning.values import initialize

__all__ = [
    "apply",
    "attach",
    "audit",
    "diagnose",
    "fold",
    "inspect",
    "measure",
    "optimizer",
    "param_groups",
    "plan",
    "sweep",
    "verify",
]

Model = TypeVar("Model", bound=nn.Module)


guard_distributed_checkpoints()
# Where the pickles that release 0.3.0 made of a whole model or optimizer look for their parts.
sys.modules[f"{__name__}._migration"], sys.modules[f"{__name__}._groups"] = migration, following


def _plan_from(
    model: nn.Module, given: Any, settings: dict[str, Any], measured: bool = True
) -> Loaded:
    """`given` is a plan, or else an example to make one with."""
    if not is_plan(given):
        return loaded(made(model, given, settings, measured))
    refuse_beside_plan(settings)
    return loaded(given)


def _given(**settings: Any) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


@collector_paused()
def plan(model: nn.Module, example: Example, **settings: Any) -> Result:
    """Gives each parameter its initial values and its optimizer's multipliers. Changes nothing.

    `base` is the tuned model, of the same code, and `base_optimizer` the optimizer or optimizers
    that it was tuned with. `base_batch_tokens`, `base_tokens`, `batch_tokens` and `tokens` are the
    two runs' sizes. `scheme` is "own" for a pre-norm base, and otherwise "deepnorm". Without a
    base, `base_layers` and `base_width` are sizes at which your learning rate works. `optimizer` is
    adam, sgd, lamb or muon. `last_matrices` names those that end a branch, if none is found.

    A tied base serves an untied model. A base that was tuned under a plan keeps its multipliers.
    """
    return made(model, example, settings)


@collector_paused()
def apply(
    model: nn.Module, example: Example | Plan, *, redraw: bool = False, **settings: Any
) -> Result:
    """Gives the model a plan's initial values, and says what it changed.

    It takes a plan, or else an example and `plan`'s keywords. Weights that may be trained are
    refused, unless `redraw` is true. On a sharded model, every rank must call it.

    If a tied head would put the first loss far above chance, a plan with no base starts the last
    norm's gain at ln(vocabulary) / (2 · width · rms of the table).
    """
    own, model = _plan_from(model, example, settings), unwrapped(model)
    result = initialize(model, own, redraw, guard.has_stepped(model))
    guard.watch(model, own, is_fresh=True)
    migration.refuse_old_checkpoints(model)
    return result


@collector_paused()
def optimizer(
    cls: Callable[..., torch.optim.Optimizer],
    model: nn.Module,
    plan: Plan,
    *,
    lr: float | None = None,
    adamw: Mapping[str, Any] | None = None,
    steps_like: str | None = None,
    **options: Any,
) -> Any:
    """An instance of `cls` whose groups all show `lr`, and whose `step` applies the multipliers.

    So any scheduler or loop keeps them. What is not given comes from the plan's base optimizer. For
    a Muon that takes only matrices, it returns a list of that and an AdamW, which `adamw` sets.
    """
    if not callable(cls):
        raise InputError("give the optimizer's class, such as torch.optim.AdamW, as the first.")
    own, model = loaded(plan), unwrapped(model)
    parameters = parameters_of(model, own)
    built = building.built(cls, parameters, own, steps_like, adamw, options | _given(lr=lr))
    guard.watch(model, own)
    return built


@collector_paused()
def param_groups(
    model: nn.Module,
    example: Example | Plan,
    *,
    lr: float | None = None,
    weight_decay: float | None = None,
    eps: float | None = None,
    adamw: Mapping[str, Any] | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Groups for any optimizer, each with its own rate. A step that would lose those raises.

    It takes a plan, or else an example and `plan`'s keywords.
    """
    own, model = _plan_from(model, example, settings, measured=False), unwrapped(model)
    given = _given(lr=lr, weight_decay=weight_decay, eps=eps)
    groups = building.scaled_groups(parameters_of(model, own), own, adamw, given)
    guard.watch(model, own)
    return groups


def fold(
    model: Model,
    example: Example | None = None,
    *,
    checkpoint: Any = None,
    optimizer: Optimizers | None = None,
    optimizer_state: Any = None,
) -> Model:
    """Ends the guard on the model's optimizer, and returns the model.

    With a `checkpoint` that release 0.2.0 saved, it loads that instead, with its multipliers moved
    into the weights, and loads `optimizer_state` into `optimizer`. Each may be a path.
    """
    inner = unwrapped(model)
    if checkpoint is None and optimizer is None and optimizer_state is None:
        guard.end(inner)
        migration.allow_old_checkpoints(inner)
        return model
    if checkpoint is None or example is None or (optimizer is None) != (optimizer_state is None):
        raise InputError(
            "to load a checkpoint, give fold an example and the checkpoint, and for an optimizer "
            "both it and its optimizer_state."
        )
    weights, taken = migration.migrated_weights(
        runnable(model), example, migration.opened(checkpoint), guard.planned(inner)
    )
    optimizers = [] if optimizer is None else listed(optimizer)
    saved = migration.opened(optimizer_state or [])
    saved = saved if isinstance(saved, list | tuple) else [saved]
    if len(saved) != len(optimizers):
        raise InputError("give one optimizer_state for each optimizer.")
    states = [
        migration.migrated_optimizer(inner, each, state, taken)
        for each, state in zip(optimizers, saved, strict=True)
    ]
    inner.load_state_dict({key: weights[plain_name(key)] for key in inner.state_dict()})
    for each, state in zip(optimizers, states, strict=True):
        each.load_state_dict(state)
    torch.clear_autocast_cache()
    return model
