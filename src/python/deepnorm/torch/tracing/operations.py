"""What the tracer knows of each of PyTorch's operations. One that is not here is not linear."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from .._running import is_collective


@dataclass(frozen=True, slots=True)
class Traits:
    #: It only moves values about.
    moves: bool = False
    #: Its result shares its operand's memory.
    views: bool = False
    #: Each value keeps its place, and autograd cannot be asked about it.
    copies: bool = False
    transposes: bool = False
    #: It takes a part of its operand.
    cuts: bool = False
    #: It can put values in another order than a view can.
    reorders: bool = False
    #: It sums its operands, as where experts' outputs are joined.
    joins: bool = False
    #: In an ordinary pass it changes nothing, or only padding.
    guards: bool = False
    compares: bool = False
    #: It takes only a shape from its first operand.
    fills: bool = False
    is_softmax: bool = False
    is_lookup: bool = False
    is_product: bool = False
    is_norm: bool = False
    is_scan: bool = False


_TABLE = {
    "view _unsafe_view expand squeeze unsqueeze alias": Traits(moves=True, views=True),
    "t transpose permute": Traits(moves=True, views=True, transposes=True),
    "slice select split split_with_sizes unbind": Traits(moves=True, views=True, cuts=True),
    "unsafe_split": Traits(moves=True, cuts=True),
    "index index_select gather": Traits(moves=True, cuts=True, reorders=True),
    "roll flip": Traits(moves=True, reorders=True),
    "detach": Traits(moves=True, views=True, copies=True),
    "copy _to_copy lift_fresh": Traits(moves=True, copies=True),
    "reshape _reshape_alias clone contiguous cat stack repeat constant_pad_nd": Traits(moves=True),
    "view_as_complex view_as_real overwrite": Traits(moves=True),
    "add sub sum index_add index_put index_copy scatter scatter_add": Traits(joins=True),
    "clamp clamp_min clamp_max masked_fill nan_to_num native_dropout where": Traits(guards=True),
    "lt le gt ge eq ne isnan isinf signbit": Traits(compares=True),
    "fill zero bernoulli uniform normal": Traits(fills=True),
    "_softmax _safe_softmax": Traits(is_softmax=True),
    "embedding _embedding_bag": Traits(is_lookup=True),
}
_BY_NAME = {name: traits for names, traits in _TABLE.items() for name in names.split()}


@cache
def traits_of(name: str) -> Traits:
    """Libraries bring their own products, norms and scans, so those go by a part of the name."""
    return _BY_NAME.get(name) or Traits(
        fills=name.endswith("_like") or name.startswith("new_"),
        joins=name.endswith("scatter_add"),
        is_product=name.endswith(("mm", "matmul", "convolution")) or "_mm_" in name or name == "mv",
        is_norm=any(f"{kind}_norm" in name for kind in ("layer", "rms", "group", "batch")),
        is_scan=name.startswith("cum") or "scan" in name,
    )


class Operation(NamedTuple):
    op: Any
    name: str
    traits: Traits
    #: The names of its arguments, and of those that it writes to.
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    is_collective: bool = False


#: By `id`, since an operation's own hash is slow. Each entry keeps its operation alive.
_DESCRIBED: dict[int, Operation] = {}


def describe(op: Any) -> Operation:
    if known := _DESCRIBED.get(id(op)):
        return known
    name: str = op.__name__.split(".")[0]
    if hasattr(op, "_schema"):
        name, schema = name.rstrip("_"), op._schema.arguments
        arguments = tuple(each.name for each in schema)
        written = tuple(a.name for a in schema if a.alias_info and a.alias_info.is_write)
    else:  # A higher-order operation.
        arguments, written = ("query", "key", "value") if name == "flex_attention" else (), ()
    _DESCRIBED[id(op)] = Operation(op, name, traits_of(name), arguments, written, is_collective(op))
    return _DESCRIBED[id(op)]


def by_name(operation: Operation, args: Any, kwargs: Any) -> dict[str, Any]:
    names = operation.arguments or map(str, range(len(args)))
    given = dict(zip(names, args))  # noqa: B905  (A keyword makes zip twice as slow.)
    return given | kwargs if kwargs else given
