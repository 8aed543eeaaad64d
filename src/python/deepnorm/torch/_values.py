"""Reads and writes a parameter's values, whole or sharded, and by the rows that have one role."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ._running import is_sharded

#: Values in one piece of a matrix, so that no float32 copy of a whole one is made.
PIECE = 1 << 22
#: The corner of a matrix whose rows are compared.
ROWS, COLUMNS = 128, 1024


def known(value: float) -> float | None:
    return value if math.isfinite(value) else None


def normal(shape: Sequence[int], source: torch.Generator | None = None) -> Tensor:
    """On the CPU, so that it is the same whatever the model's device or the default one."""
    return torch.randn(shape, generator=source or torch.Generator().manual_seed(0), device="cpu")


def whole(tensor: Any) -> Tensor:
    """Every rank must ask for a sharded one."""
    values: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    return values


@contextmanager
def rewritten(tensor: Any) -> Iterator[Tensor]:
    """The whole tensor, to write to. If it is sharded, all ranks get the first rank's values."""
    values = whole(tensor)
    yield values
    if is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        tensor.copy_(distribute_tensor(values, tensor.device_mesh, tensor.placements))


def views_of(tensor: Tensor, axis: int | None, rows: Any) -> list[Tensor]:
    """The rows that have one role. They share the tensor's memory."""
    if axis is None:
        return [tensor]
    ordered = tensor.movedim(axis, 0)
    starts = [start for start, _ in rows]
    step = starts[1] - starts[0] if len(rows) > 1 else 0
    evenly = range(starts[0], starts[-1] + 1, max(step, 1))
    if step > 0 and list(map(tuple, rows)) == [(n, n + 1) for n in evenly]:
        return [ordered[evenly.start : evenly.stop : step]]
    return [ordered[start:stop] for start, stop in rows]


def _pieces(tensor: Tensor) -> Sequence[Tensor]:
    size = tensor.numel()
    return [tensor] if size <= PIECE else tensor.split(max(1, PIECE * len(tensor) // size))


def moments(views: list[Tensor]) -> list[float | None]:
    """The count, the sum, the sum of squares, the largest size, and the count of zeros."""
    count, total, squares, largest, zeros = 0, 0.0, 0.0, 0.0, 0
    for view in filter(Tensor.numel, views):
        for piece in _pieces(view):
            values, n = piece.real.float(), piece.numel()
            low, high = map(float, values.aminmax())
            origin, shift, spread, nonzero = low, 0.0, 0.0, n * bool(low)
            if low != high:
                # About one of the values, so that a small spread is not lost in rounding.
                origin, nonzero = float(values[(0,) * values.dim()]), int(values.count_nonzero())
                centred = values - origin
                shift, spread = float(centred.sum()), float(centred.square_().sum())
            count, total = count + n, total + shift + n * origin
            squares += spread + 2 * origin * shift + n * origin**2
            largest, zeros = max(largest, -low, high), zeros + n - nonzero
    return [count, known(total), known(squares), known(largest), zeros]


def alignment(views: list[Tensor]) -> list[float | None] | None:
    """Rows, columns, and the mean squared cosine between two rows. Training raises it."""
    if views[0].dim() < 2 or not views[0].numel():
        return None
    corners = [view.flatten(0, -2)[:ROWS, :COLUMNS] for view in views[:ROWS]]
    rows = (torch.cat(corners)[:ROWS] if corners[1:] else corners[0]).float()
    rows = rows / torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min_(1e-30)
    count = len(rows)
    with torch.autocast(rows.device.type, enabled=False):
        total = float((rows @ rows.T).fill_diagonal_(0).square().sum())
    return [count, rows.shape[1], known(total / max(count * (count - 1), 1))]


def repeats(matrix: Tensor) -> bool:
    """Whether its rows, or its columns, begin again: shards that were drawn from one seed do."""
    flat = matrix.flatten(0, -2)
    for lines in flat, flat.T:
        starts = [len(lines) // parts for parts in (2, 3, 5, 7) if len(lines) % parts == 0]
        first, *others = (lines[start, :32].tolist() for start in (0, *starts))
        if first in others and len(set(first)) > 3:
            return True
    return False


def has_denormals(tensor: Tensor) -> bool:
    """No draw gives one, and the halves of an address in unused memory read as such."""
    if tensor.dtype not in (torch.float32, torch.bfloat16):
        return False
    tiny = torch.finfo(tensor.dtype).tiny
    return any(torch.logical_and(p, p.abs() < tiny).any() for p in _pieces(tensor))
