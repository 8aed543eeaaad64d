"""Judges the rehearsal's steps. docs/diagnose.md says what each threshold catches."""

import math
from collections.abc import Callable

from .findings import NO_OPTIMIZER, Findings
from .objective import TOLERABLE_EXCESS
from .rehearsal import Rehearsal, Stepped, median, ratio
from .twin import peak_is_assumed

LEAST_PROGRESS = 1e-3
LEAST_RELATIVE_STEPS = 1e-6
MOST_RELATIVE_STEP = 1
LEAST_CHANGED = 0.5
MOST_SHRINKAGE = 0.5
LEAST_GRADIENT_OVER_EPSILON = 0.1
OPTIMIZER = ["the optimizer"]


def _median_matrix(run: Rehearsal, value: Callable[[Stepped], float]) -> float:
    """Over the matrices that have a gradient. Most rows of an embedding have none."""
    matrices = (t for t in run.tensors if not t.is_vector and t.role != "embedding")
    return median(value(tensor) for tensor in matrices if tensor.has_gradient)


def _check_sizes(run: Rehearsal, found: Findings) -> None:
    # A matrix that starts near 0 grows many times over in any step.
    step = _median_matrix(run, lambda t: t.first_step / t.norm if t.norm > 1e-5 else math.nan)
    if step > MOST_RELATIVE_STEP:
        found.fail(
            "rate_too_high",
            f"One step changes most matrices by {step:.2g} times their own size.",
            "Lower the learning rate.",
            OPTIMIZER,
        )
    if lost := [tensor.name for tensor in run.tensors if tensor.changed < LEAST_CHANGED]:
        found.fail(
            "lost_steps",
            "Most values of these 16-bit tensors never changed: the steps are below their "
            "rounding.",
            "Keep the weights in float32 and use autocast, or use an optimizer with master "
            "weights.",
            lost,
        )
    shrinkage = _median_matrix(run, lambda t: ratio(t.shrinkage, t.norm * t.all_steps))
    if shrinkage > MOST_SHRINKAGE:
        found.fail(
            "decay_dominates",
            "The steps mostly shrink the matrices: their cosine with minus the weights is "
            f"{shrinkage:.2f}.",
            "Lower the weight decay. If it is given to Adam, which adds it to the gradient, use "
            "AdamW.",
            OPTIMIZER,
        )
    gradient = _median_matrix(run, lambda t: ratio(t.last_gradient, t.epsilon))
    if gradient < LEAST_GRADIENT_OVER_EPSILON and run.losses[-1] > 0.5 * run.losses[0]:
        found.fail(
            "large_epsilon",
            "Most matrices' gradients are under a tenth of the optimizer's epsilon of "
            f"{_median_matrix(run, lambda t: t.epsilon):.2g}, which therefore shrinks their steps.",
            "Lower eps. If it is small already, the gradients vanish: see each layer's "
            "gradient_rms.",
            OPTIMIZER,
        )


def _check_progress(run: Rehearsal, layers: int, found: Findings) -> None:
    """Without a warm-up the first steps may overshoot, so the best of the later half counts."""
    first, best = run.losses[0], min(run.losses[len(run.losses) // 2 :])
    margin = LEAST_PROGRESS * abs(first)
    if best < first - margin:
        return
    little = f"The loss goes only from {first:.5g} to {best:.5g} on one batch"
    frozen = [p for p in run.launch.model.parameters() if not p.requires_grad]
    # A running optimizer's momentum comes from other batches, and its rate may have fallen since.
    if run.is_trained and best < first + TOLERABLE_EXCESS:
        found.doubt(
            f"{little}, which a trained model may know already. Give it one that it has not seen."
        )
    elif best < first and sum(sum(n > 1 for n in p.shape) > 1 for p in frozen) >= max(2, layers):
        found.doubt(f"{little}. Matrices are frozen, and an adapter may start that slowly.")
    elif best <= first + margin:
        found.fail(
            "no_progress",
            f"{little}.",
            "Raise the learning rate, and check that the loss depends on the weights.",
            OPTIMIZER,
        )
    elif sum(t.loss_slope for t in run.tensors if not math.isnan(t.loss_slope)) > 0:
        found.fail(
            "no_progress",
            "The optimizer's step goes up the gradient, and the loss goes from "
            f"{first:.3g} to {best:.3g}.",
            "Turn maximize off, and check the sign of the learning rate.",
            OPTIMIZER,
        )
    else:
        found.fail(
            "rate_too_high",
            f"The loss rises from {first:.3g} to {best:.3g} on one batch, although each step goes "
            "down the gradient.",
            "Lower the learning rate.",
            OPTIMIZER,
        )


def _check_steps(run: Rehearsal, layers: int, found: Findings) -> None:
    """Each fault would set off the later checks too, so the first that is found is named."""
    if not math.isfinite(run.losses[-1]):
        found.fail(
            "not_finite",
            f"The loss is NaN or infinite after {len(run.losses) - 1} of the optimizer's steps.",
            "Lower the learning rate. If the weights are float16, in which Adam's epsilon is 0, "
            "keep them in float32 and use autocast.",
            ["the loss"],
        )
        return
    _check_sizes(run, found)
    if found.failures or any(math.isnan(tensor.epsilon) for tensor in run.tensors):
        return  # A tensor with no epsilon is in no group, which is a finding of its own.
    _check_progress(run, layers, found)
    change = _median_matrix(
        run, lambda t: ratio(t.all_steps, t.norm) if t.is_in_layer else math.nan
    )
    if not found.failures and change < LEAST_RELATIVE_STEPS:
        found.fail(
            "no_progress",
            "The steps change most of the layers' matrices by under a millionth of their size.",
            "Raise their learning rate, or freeze them if they are meant to stay.",
            OPTIMIZER,
        )


def check(run: Rehearsal, layers: int, found: Findings) -> None:
    launch, own = run.launch, Findings()
    if not run.has_steps:
        if launch.optimizers:
            found.doubt("The optimizer took no step, since it needs a closure or other ranks.")
        found.skip("steps", "the steps" if launch.optimizers else NO_OPTIMIZER)
        return
    _check_steps(run, layers, own)
    is_assumed = any(peak_is_assumed(each, launch.schedulers) for each in launch.optimizers)
    assumption = "The schedule's peak is taken to be the groups' initial_lr."
    remedy = "If it is another, give scheduler."
    is_under_way = any(
        0 < float(group["lr"]) < float(group.get("initial_lr", 0))
        for each in launch.optimizers
        for group in each.param_groups
    )
    for (cause, message, fix), tensors in own.failures.items():
        # Some schedules, such as the first Transformer's, stay far below their initial_lr.
        if is_assumed and is_under_way and cause in ("rate_too_high", "not_finite"):
            found.doubt(f"{assumption} At that rate: {message} {fix} {remedy}")
        else:
            found.fail(cause, message, fix, tensors)
    found.doubts += own.doubts
    if is_assumed:
        found.note(f"{assumption} {remedy}")
