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


def moments(views: list[Tensor]) -> list[float | None]:
    """The count, the sum, the sum of squares, the largest size, and the count of zeros."""
    count, total, squares, largest, zeros = 0, 0.0, 0.0, 0.0, 0
    for view in filter(Tensor.numel, map(torch.atleast_1d, views)):
        for piece in view.split(max(1, PIECE * len(view) // view.numel())):
            values = piece.real.float()
            first = values[(0,) * values.dim()]
            # About one of the values, so that a constant has no spread at all.
            centred, n = values - first, piece.numel()
            sums = first, centred.sum(), centred.square_().sum(), values.abs().max()
            origin, shift, spread, size = torch.stack(sums).tolist()
            count, total = count + n, total + shift + n * origin
            squares += spread + 2 * origin * shift + n * origin**2
            largest, zeros = max(largest, size), zeros + n - int(values.count_nonzero())
    return [count, known(total), known(squares), known(largest), zeros]


def alignment(views: list[Tensor]) -> list[float | None] | None:
    """Rows, columns, and the mean squared cosine between two rows. Training raises it."""
    if views[0].dim() < 2 or not views[0].numel():
        return None
    corners = [view.flatten(0, -2)[:ROWS, :COLUMNS] for view in views[:ROWS]]
    rows = torch.nn.functional.normalize(torch.cat(corners)[:ROWS].float(), dim=1, eps=1e-30)
    count = len(rows)
    with torch.autocast(rows.device.type, enabled=False):
        total = float((rows @ rows.T).fill_diagonal_(0).square().sum())
    return [count, rows.shape[1], known(total / max(count * (count - 1), 1))]


def repeats(matrix: Tensor) -> bool:
    """Whether its rows, or its columns, begin again: shards that were drawn from one seed do."""
    flat = matrix.flatten(0, -2)
    for lines in flat, flat.T:
        starts = [len(lines) // parts for parts in (2, 3, 5, 7) if len(lines) % parts == 0]
        first = lines[0, :32]
        if starts and len(first.unique()) > 3 and (lines[starts, :32] == first).all(1).any():
            return True
    return False


def has_denormals(tensor: Tensor) -> bool:
    """No draw gives one, and the halves of an address in unused memory read as such."""
    if tensor.dtype not in (torch.float32, torch.bfloat16):
        return False
    pieces = tensor.flatten().split(PIECE)
    return any(((p != 0) & (p.abs() < torch.finfo(p.dtype).tiny)).any() for p in pieces)
