"""Plans, converts and checks a PyTorch model by running it, with no list of families.

    import deepnorm.torch as dn

    plan = dn.plan(model, example, base_layers=6)
    dn.apply(model, plan)
    optimizer = dn.optimizer(torch.optim.AdamW, model, plan, lr=1e-3)
    assert dn.audit(model, example, plan=plan, optimizer=optimizer)["verdict"] == "pass"

`example` is what the model is called with: a tensor, a tuple of arguments, or a dict of keywords.
Only `apply`, and `fold` with a checkpoint, change the model.
"""

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
from torch import nn

from .._call import Result, call
from .._core import InputError
from . import _audit, _groups, _guard, _migration, _plan
from ._ladder import ladder
from ._observation import inspection
from ._outputs import Loss
from ._plan import Plan
from ._reading import read
from ._running import Example, is_sharded, named_parameters, plain_name, runnable, unwrapped
from ._trace import trace
from ._twin import Optimizers, listed

__all__ = [
    "apply",
    "audit",
    "diagnose",
    "fold",
    "inspect",
    "measure",
    "optimizer",
    "param_groups",
    "plan",
    "verify",
]

Model = TypeVar("Model", bound=nn.Module)


def _require_numbers(**settings: Any) -> None:
    for name, value in settings.items():
        number = float(value) if isinstance(value, torch.Tensor) and not value.dim() else value
        is_good = isinstance(number, Real) and 0 <= float(number) < float("inf")
        if (value is not None or name == "lr") and not (is_good and (number or name != "lr")):
            raise InputError(f"{name} is {value!r}. Give a positive number.")


def _plan_from(
    model: nn.Module, given: Any, settings: dict[str, Any], measured: bool = True
) -> Result:
    """`given` is a plan, or else an example to make one with."""
    if not _plan.is_plan(given):
        return _plan.made(model, given, settings, measured)
    _refuse_beside_plan(settings)
    return _plan.loaded(given)


def _refuse_beside_plan(settings: dict[str, Any]) -> None:
    for name in (name for name, value in settings.items() if value is not None):
        raise InputError(f"{name} is given beside a plan, which settles it. Give it to plan().")


def inspect(model: nn.Module, example: Example) -> Result:
    """Finds the stacks, each sublayer's norm sites and multipliers, and each matrix's role."""
    model = runnable(model)
    return inspection(model, read(trace(model, example)))


def plan(model: nn.Module, example: Example, **settings: Any) -> Result:
    """Gives each parameter its initial values and its optimizer's multipliers. Changes nothing.

    `scheme` is "deepnorm" unless it is given. `base_layers` is a depth at which your learning rate
    works. `optimizer` is adam, sgd, lamb or muon. `base_init` names a base other than Xavier.
    `base` is a tuned model of the same code. Only it is run, and every number is relative to it.
    `reach` is a result of `verify`, whose measured multipliers the plan then takes.
    Raises InputError, with the line of `forward` to write, if the scheme does not fit the model.
    """
    return _plan.made(model, example, settings)


def apply(
    model: nn.Module, example: Example | Plan, *, redraw: bool = False, **settings: Any
) -> Result:
    """Gives the model a plan's initial values, and says what it changed.

    It takes a plan, or else an example and `plan`'s keywords. Weights that may be trained are
    refused, unless `redraw` is true. On a sharded model, every rank must call it.
    """
    own, model = _plan_from(model, example, settings), unwrapped(model)
    result = _plan.initialize(model, own, redraw, _guard.has_stepped(model))
    _guard.watch(model, own, is_fresh=True)
    _migration.refuse_old_checkpoints(model)
    return result


def optimizer(
    cls: Callable[..., torch.optim.Optimizer],
    model: nn.Module,
    plan: Plan,
    *,
    lr: float,
    steps_like: str | None = None,
    **options: Any,
) -> Any:
    """An instance of `cls` whose groups all show `lr`, and whose `step` applies the multipliers.

    So any scheduler or loop keeps them. For a Muon that takes only matrices, it returns a list of
    that and an AdamW.
    """
    if not callable(cls):
        raise InputError("give the optimizer's class, such as torch.optim.AdamW, as the first.")
    _require_numbers(lr=lr, weight_decay=options.get("weight_decay"))
    own, model = _plan.loaded(plan), unwrapped(model)
    groups = _groups.groups_of(_plan.parameters_of(model, own), own)
    options["lr"] = lr
    built = _groups.multiplying_optimizer(cls, groups, own["optimizer"], steps_like, options)
    _groups.require_muon_scaling(listed(built)[0], own["muon_scaling"])
    _guard.watch(model, own)
    return built


def param_groups(
    model: nn.Module,
    example: Example | Plan,
    *,
    lr: float,
    weight_decay: float | None = None,
    eps: float | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Groups for any optimizer, each with its own rate. A step that would lose those raises.

    It takes a plan, or else an example and `plan`'s keywords. Only matrices and embeddings decay.
    """
    _require_numbers(lr=lr, weight_decay=weight_decay, eps=eps)
    own, model = _plan_from(model, example, settings, measured=False), unwrapped(model)
    groups = _groups.groups_of(_plan.parameters_of(model, own), own)
    _guard.watch(model, own)
    given = {"lr": lr, "weight_decay": weight_decay, "eps": eps}
    return _groups.scaled_groups(groups, own["optimizer"], given)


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
        _guard.end(inner)
        _migration.allow_old_checkpoints(inner)
        return model
    if checkpoint is None or example is None or (optimizer is None) != (optimizer_state is None):
        raise InputError(
            "to load a checkpoint, give fold an example and the checkpoint, and for an optimizer "
            "both it and its optimizer_state."
        )
    weights, taken = _migration.migrated_weights(
        runnable(model), example, _migration.opened(checkpoint), _guard.planned(inner)
    )
    optimizers = [] if optimizer is None else listed(optimizer)
    saved = _migration.opened(optimizer_state or [])
    saved = saved if isinstance(saved, list | tuple) else [saved]
    if len(saved) != len(optimizers):
        raise InputError("give one optimizer_state for each optimizer.")
    states = [
        _migration.migrated_optimizer(inner, each, state, taken)
        for each, state in zip(optimizers, saved, strict=True)
    ]
    inner.load_state_dict({key: weights[plain_name(key)] for key in inner.state_dict()})
    for each, state in zip(optimizers, states, strict=True):
        each.load_state_dict(state)
    torch.clear_autocast_cache()
    return model


def audit(
    model: nn.Module,
    example: Example,
    *,
    plan: Plan | None = None,
    optimizer: Optimizers | None = None,
    weights: bool = True,
    rehearse: bool = True,
    loss: Loss | None = None,
    causal: bool | None = None,
    strict: bool = False,
    lr: float | None = None,
    steps_like: str | None = None,
    **settings: Any,
) -> Result:
    """Checks the forward pass in both modes, the fresh weights and the optimizer, and diagnoses.

    It judges by a plan, or else by `plan`'s keywords. `weights=False` leaves the weights out, as
    for a resumed run. It never waits for another rank, so of a sharded model it sees the optimizer.
    """
    model, own = unwrapped(model), None if plan is None else _plan.loaded(plan)
    if own is not None:
        _refuse_beside_plan(settings)
        _plan.parameters_of(model, own)
    parameters, optimizers = named_parameters(model), [] if optimizer is None else listed(optimizer)
    if own is not None and any(map(is_sharded, parameters.values())):
        frozen = [name for name, parameter in parameters.items() if not parameter.requires_grad]
        seen: dict[str, Any] = {"frozen": frozen}
    else:
        seen = _audit.model_document(
            runnable(model),
            example,
            optimizers,
            weights=weights,
            rehearse=rehearse,
            loss=loss,
            causal=causal,
        )
    seen["optimizers"] = [_audit.optimizer_document(each, model) for each in optimizers]
    is_applied = _guard.has_absorbed(model)
    settings |= {"strict": strict, "lr": lr, "steps_like": steps_like, "applied": is_applied}
    return call("torch.audit", settings, (), seen | {"plan": own})


def diagnose(
    model: nn.Module,
    example: Example,
    optimizer: Optimizers | None = None,
    loss: Loss | None = None,
    causal: bool | None = None,
) -> Result:
    """Rehearses a few real steps at the schedule's peak, judges them, and puts everything back.

    It needs no scheme. `loss` takes the model's output. `causal=True` says that no output may
    depend on a later token, which is otherwise checked only if the attention has such a mask.
    """
    model, optimizers = runnable(model), [] if optimizer is None else listed(optimizer)
    seen = _audit.model_document(
        model, example, optimizers, both_modes=False, loss=loss, causal=causal
    )
    seen["optimizers"] = [_audit.optimizer_document(each, model) for each in optimizers]
    return call("torch.diagnose", {}, (), seen)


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
