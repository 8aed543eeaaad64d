"""From the states in which a branch's matrices were reached to their roles."""

from torch import Tensor

from ..tracing.graph import Node, attention_operands, attention_scale
from .branch import Branch, State, Use, is_linear, reaches
from .passthrough import Steps
from .rows import Product, as_ranges, factors_of, product_at, rows_under

ATTENTION = {State.QUERY: "q", State.KEY: "k", State.VALUE: "v", State.TAIL: "out"}


def assign_roles(branch: Branch, fork: Node) -> list[Use]:
    """It also sets the branch's kind."""
    parts = [
        (product, state, rows)
        for product, states in branch.products.items()
        for state, rows in _rows_by_state(product, states).items()
    ]
    states = sorted(state.name for _, state, _ in parts if state is not State.ROUTER)
    values = [product for product, state, _ in parts if state is State.VALUE]
    if branch.attention and not branch.mixers:
        is_cross = values and not any(reaches(value.data, fork) for value in values)
        branch.kind = "cross" if is_cross else "attn"
        roles = {state: ("cross_" if is_cross else "") + role for state, role in ATTENTION.items()}
        roles |= dict.fromkeys((State.GATE, State.ROUTER, State.SCORE), "router")
    elif not branch.mixers and states in (["GATE"], ["UP"], ["GATE", "UP"]):
        branch.kind = "ffn"
        roles = {State.TAIL: "ffn_out", State.UP: "ffn", State.ROUTER: "router"}
        roles[State.GATE] = "ffn_gate" if "UP" in states else "ffn"
    else:
        is_conv = branch.mixers == {"window"} and branch.norms and not branch.attention
        branch.kind = "conv" if is_conv else "other"
        roles = {State.TAIL: "out"}
    uses = []
    for product, state, rows in [(branch.last, State.TAIL, rows_under(branch.last, None)), *parts]:
        is_head = len(branch.values) > 1 and state in (State.QUERY, State.KEY, State.VALUE)
        count = sum(len(own) for _, s, own in parts if s is state) if is_head else len(rows)
        uses += _uses_of_matrix(product, roles.get(state, "unknown"), rows, count)
    return uses


def roles_in_router(router: Branch) -> list[Use]:
    return [
        Use(name, "router" if State.ROUTER in states else "unknown")
        for product, states in router.products.items()
        for name in product.weight.parameters
    ]


def _rows_by_state(product: Product, masks: dict[State, Tensor | None]) -> dict[State, set[int]]:
    """A row with two roles has none that is known, except in x · sigmoid(x)."""
    rows = {state: rows_under(product, mask) for state, mask in masks.items()}
    if State.GATE in rows and State.UP in rows:
        rows[State.UP] -= rows[State.GATE]
    for minor in (State.ROUTER, State.SCORE):  # Queries may also feed a position bias, or a gate.
        if minor in rows:
            rows[minor] -= set().union(*(rows[state] for state in rows if state is not minor))
    if sum(map(len, rows.values())) > len(set().union(*rows.values())):
        return {State.DEEP: rows_under(product, None)}
    return {state: own for state, own in rows.items() if own}


def _uses_of_matrix(product: Product, role: str, rows: set[int], outputs: int) -> list[Use]:
    """`outputs` counts the rows of all heads, where each head has a matrix of its own."""
    stored = product.stored()
    if stored is None or product.has_window:
        return [Use(name, "unknown") for name in product.weight.parameters]
    name, axis, first = stored
    shape = outputs, product.columns
    if axis is not None:
        return [Use(name, role, shape, axis, as_ranges(rows, first))]
    if len(rows) < product.rows and not role.startswith("ffn"):
        return [Use(name, "unknown")]
    return [Use(name, role, shape)]


def is_homogeneous(branch: Branch, steps: Steps) -> bool:
    """Whether a factor on its first matrix may as well be on its last, as with ReLU."""
    own = [node for state, node in branch.passed if state is State.UP and not steps[node]]
    if branch.kind == "ffn":
        return [node.name for node in own if node.name == "mul" or not is_linear(node)] == ["relu"]
    return branch.kind in ("attn", "cross")


def logit_scale(branch: Branch, steps: Steps) -> float | None:
    """What multiplies attention's logits, over the usual 1/√(head size). None past a norm."""

    def back(node: Node) -> tuple[float, Node]:
        """Along first operands, as far as a product. Rotary positions keep the size."""
        factor = 1.0
        while not factors_of(node) and node.active_inputs:
            step = steps[node]
            if step and step.kind == "norm":
                break
            factor *= abs(step.factor) if step and step.factor > 0 else 1
            node = step.source if step else node.active_inputs[0]
        return factor, node

    if not branch.attention:
        return None
    if operands := attention_operands(branch.attention):
        scale = attention_scale(branch.attention.args, operands[0].shape[-1])
    else:
        scale, scores = back(branch.attention)
        scale, operands = scale * scores.args.get("alpha", 1), factors_of(scores)
    lines = [back(operand) for operand in operands[:2]]
    if len(lines) < 2 or not all(product_at(end) for _, end in lines):
        return None
    return float(scale * lines[0][0] * lines[1][0] * operands[0].shape[-1] ** 0.5)
