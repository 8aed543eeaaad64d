"""Changes one sequence, or one token, and looks at which other outputs change with it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._outputs import main_tensor
from ._running import Example, arguments, model_kept, random_state_kept, tensors_in
from ._values import known


def _is_mask(tensor: Tensor) -> bool:
    return len(tensor.unique()) <= 2 and (tensor.dim() <= 2 or not tensor.is_floating_point())


def _changed(part: Tensor, whole: Tensor) -> Tensor:
    """Other values that the model is known to take."""
    if whole.is_floating_point():
        noise = torch.randn(part.shape, generator=torch.Generator().manual_seed(0))
        return part + whole.std() * noise.to(part)
    values = whole.unique()
    return values[(torch.searchsorted(values, part.contiguous()) + 1) % len(values)]


class _Passes:
    def __init__(self, model: nn.Module, example: Example) -> None:
        self._model, self._example = model, example
        self.plain = self.output(lambda _: None)

    def output(self, change: Callable[[list[Tensor]], object]) -> Tensor | None:
        args, kwargs = arguments(self._example)
        named = [v for k, v in kwargs.items() if not any(w in k for w in ("label", "mask", "pos"))]
        inputs = [t for t in tensors_in((args, named)) if t.dim() > 1 and not _is_mask(t)]
        with model_kept(self._model), random_state_kept(0), torch.no_grad():
            change(inputs)
            result = main_tensor(self._model.eval()(*args, **kwargs))
        return None if result is None else result.double().nan_to_num(0, 0, 0)

    def leak(self, axis: int, index: int, is_in_time: bool) -> list[float | None] | None:
        """The rms change of the other outputs, of the changed one's own, and the outputs' rms."""
        plain = self.plain
        if plain is None or plain.dim() <= axis + 1 or plain.shape[axis] < 2:
            return None
        index %= (size := plain.shape[axis])

        def change(inputs: list[Tensor]) -> None:
            # A decoder's tokens come after the encoder's, and the first input may be an image.
            fitting = [t for t in inputs if t.shape[: axis + 1] == plain.shape[: axis + 1]]
            for tensor in fitting[-1:] if is_in_time or axis else fitting[:1]:
                tensor.select(axis, index).copy_(_changed(tensor.select(axis, index), tensor))

        try:
            other = self.output(change)
        except (RuntimeError, ValueError, IndexError):  # It counts some special token.
            return None
        if other is None or other.shape != plain.shape:
            return None
        moved = (other - plain).square().movedim(axis, 0).reshape(size, -1).mean(1)
        rest = (moved.sum() - moved[index]).clamp_min(0) / (size - 1)
        sizes = rest.sqrt(), moved[index].sqrt(), plain.square().mean().sqrt()
        return [known(float(each)) for each in sizes] if moved.any() else None

    def axis_of_positions(self) -> int | None:
        """With one token everywhere, only positions can make the outputs differ."""

        def fill(inputs: list[Tensor]) -> None:
            for tensor in inputs:
                tensor.copy_(tensor[:1, :1].clone().expand_as(tensor))

        same = self.output(fill)
        if same is None:
            return None
        varies = [float(same.std(axis).mean()) > 1e-2 * float(same.abs().mean()) for axis in (0, 1)]
        return varies.index(True) if sum(varies) == 1 else None


def leaks(model: nn.Module, example: Example, is_causal: bool) -> dict[str, Any]:
    passes = _Passes(model, example)
    size = 0 if passes.plain is None else len(passes.plain)
    across = passes.leak(0, 1 if size > 2 else 0, False)
    found: dict[str, Any] = {"across_first_axis": across, "time_axis": 1}
    if across and (across[0] or 0) > 1e-4 * (across[1] or 0):
        # The example may be [token][sequence].
        found["across_second_axis"] = passes.leak(1, 0, False)
        flags = {getattr(module, "batch_first", None) for module in model.modules()}
        is_stated = len(flags - {None}) == 1 or hasattr(model, "config")
        if found["across_second_axis"]:
            found["time_axis"] = (
                int(False not in flags) if is_stated else passes.axis_of_positions()
            )
    if is_causal and found["time_axis"] is not None:
        found["from_future"] = passes.leak(found["time_axis"], -1, True)
    return found
