"""Reads what a residual addition adds: its branches, their multipliers, and each tensor's role.

One walk goes back from the sum to the fork. A path's state says what it has passed:

    tail    nothing but sums, multipliers and norms
    up      the last matrix; `gate`, an activation function too
    value   attention, as its values; `score`, as its weights; then `query` or `key`
    router  a product with the tail, as its weights
    deep    a first matrix, or something that mixes tokens and is not attention
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ._rows import Product, as_ranges, factors_of, mask_before, product_at, rows_under
from ._steps import MOVES, Passage, Step, Steps, gain_of, passage
from ._stream import Addition, terms_of
from ._trace import GUARDS, SOFTMAXES, Node, attention_operands

#: Experts' outputs are joined by these.
JOINS = {"add", "sub", "sum", "index_add", "index_put", "scatter_add", "scatter", "index_copy"}
CUTS = {"slice", "select", "split", "split_with_sizes", "unsafe_split", "unbind", "index", "gather"}
CUTS |= {"index_select"}
BIASES = {"tail": "last_bias", "value": "inner_bias", "up": "inner_bias", "gate": "inner_bias"}
BIASES |= dict.fromkeys(("query", "key", "score", "router"), "score_bias")
#: The factors in GELU's formulas.
GELU_FACTORS = (0.5, 0.5**0.5, (2 / math.pi) ** 0.5, 0.044715, 1.702)
SHORT = {"query": "q", "key": "k", "value": "v"}


@dataclass(frozen=True)
class Use:
    """One job of a parameter, or of some of its rows."""

    name: str
    role: str
    #: Outputs and inputs, for a matrix.
    shape: tuple[int, int] | None = None
    axis: int | None = None
    rows: tuple[tuple[int, int], ...] | None = None
    #: For a norm's gain, as it acts.
    gain: float | None = None


@dataclass
class Branch:
    """All that lies behind one last matrix."""

    last: Product
    tail: Passage
    #: The states in which each matrix was reached, with the mask of the values that were.
    products: dict[Product, dict[str, Tensor | None]] = field(default_factory=dict)
    #: The lines that leave the fork, by the state in which they were reached.
    entries: list[tuple[str, Node]] = field(default_factory=list)
    #: The softmax or the fused kernel, and the values that it weighs.
    attention: Node | None = None
    values: Node | None = None
    mixers: set[str] = field(default_factory=set)
    norms: set[str] = field(default_factory=set)
    is_cut: bool = False
    #: What each attention weighs. Heads may be modules of their own.
    all_values: list[Node] = field(default_factory=list)
    #: The operations that were passed, in each state.
    passed: list[tuple[str, Node]] = field(default_factory=list)
    inner_factor: float = 1
    kind: str = "other"


def uses_of_step(step: Step, state: str) -> list[Use]:
    is_norm = step.kind in ("norm", "gain", "shift")
    uses = []
    for name in step.multiplier.parameters if step.multiplier else ():
        is_vector = step.multiplier and step.multiplier.size > 1
        role = "norm" if is_vector and state not in ("query", "key", "router") else "temperature"
        other = Use(name, "router" if BIASES.get(state) == "score_bias" else "unknown")
        uses.append(Use(name, role, gain=gain_of(step).mean) if is_norm else other)
    for name in step.addend.parameters if step.addend else ():
        uses.append(Use(name, "shift" if is_norm else BIASES.get(state, "unknown")))
    return uses


class Reader:
    def __init__(self, addition: Addition, steps: Steps) -> None:
        self.addition = addition
        self.steps = steps
        self.uses: list[Use] = []
        self.branches: list[Branch] = []
        #: Ends of the tail that are no matrix, with what was passed on the way.
        self.loose_ends: list[tuple[Node, Passage]] = []
        #: Whether a multiplier lies where it is not the whole branch's.
        self.has_hidden_factor = False
        #: Whether one tensor is added twice.
        self.has_repeated_term = False
        self.tail_nodes: set[Node] = set()
        self._read_tail()

    def reaches(self, node: Node, target: Node) -> bool:
        seen, stack = set(), [node]
        while stack:
            node = stack.pop()
            if node is target:
                return True
            if node.id > target.id and node not in seen:
                seen.add(node)
                stack += node.inputs
        return False

    def _weights_of(self, node: Node, state: str) -> Node | None:
        """The operand of an elementwise product that only weighs the other."""
        if node.name != "mul" or not all(operand.is_active for operand in node.inputs):
            return None
        for operand in node.inputs:
            is_squashed = state == "tail" and self.steps.root(operand).name == "sigmoid"
            if is_squashed or operand.stored_size < max(x.stored_size for x in node.inputs):
                return operand
        return None

    def _read_tail(self) -> None:
        addition = self.addition
        # The last item says whether only sums and steps lie between the node and the end.
        stack = [(addition.end, Passage(), True)]
        while stack:
            node, passed, is_term = stack.pop()
            if node is addition.fork or node in self.tail_nodes:
                self.has_repeated_term |= is_term and node not in addition.skip
                continue
            if not node.is_active:
                self.uses += [Use(name, "last_bias") for name in node.parameters]
                continue
            self.tail_nodes.add(node)
            terms, weights = terms_of(node, self.steps), self._weights_of(node, "tail")
            if node.id < addition.fork.id:
                self.loose_ends.append((node, passed))
            elif step := self.steps[node]:
                self.uses += uses_of_step(step, "tail")
                stack.append((step.source, passed.then_earlier(step), is_term))
            elif terms:
                stack += [(x, passed.then_earlier(Step("scale", x, k)), is_term) for x, k in terms]
            elif (product := product_at(node)) and not product.has_window:
                self.branches.append(self._read_branch(product, passed))
            elif weights or node.name in JOINS or node.name in MOVES or node.is_idle_guard:
                stack += [(x, passed, False) for x in node.inputs if x is not weights]
                if weights:
                    self._read_router(weights)
            else:
                self.loose_ends.append((node, passed))

    def _note_hidden_factors(self, branch: Branch, counted: set[Node]) -> None:
        """A factor before a softmax or a sigmoid is a temperature, and leaves the size alone."""
        names = {node.name for _, node in branch.passed}
        usual = (1, *GELU_FACTORS) if names & {"tanh", "erf", "sigmoid"} else (1,)
        for state, node in branch.passed:
            step = self.steps[node]
            if not step or step.kind != "scale" or step.multiplier or node in counted:
                continue
            is_weight = self._softmax_behind(node, SOFTMAXES | {"sigmoid"}) is not None
            if state in ("up", "gate", "value") or (state in ("score", "router") and is_weight):
                known = usual if state in ("up", "gate") else (1,)
                is_known = any(math.isclose(abs(step.factor), k, rel_tol=1e-3) for k in known)
                self.has_hidden_factor |= not is_known

    def _read_router(self, node: Node) -> None:
        router = Branch(Product(node, node, node, 0, 0, 0), Passage())
        self._walk(router, "router", with_masks=False)
        self._note_hidden_factors(router, set())
        for product, states in router.products.items():
            role = "router" if "router" in states else "unknown"
            self.uses += [Use(name, role) for name in product.weight.parameters]

    def _read_branch(self, last: Product, tail: Passage) -> Branch:
        branch = Branch(last, tail)
        self._add_biases(last, "tail")
        self._walk(branch, "up", with_masks=False)
        is_fused = branch.is_cut and any(len(states) > 1 for states in branch.products.values())
        if is_fused and not branch.mixers:
            branch = Branch(last, tail)
            self._walk(branch, "up", with_masks=True)
        fork = self.addition.fork
        factor = passage(self.steps, last.data, fork).factor
        # Half of a product is how GELU is often written.
        is_gelu = any(node.name in ("tanh", "erf") for _, node in branch.passed)
        is_half = is_gelu and factor == 0.5 and self.steps.root(last.data).name == "mul"
        on_values = [passage(self.steps, values, fork).factor for values in branch.all_values]
        branch.inner_factor = (1 if is_half else factor) * agreed(on_values or [1])
        self._assign_roles(branch)
        if branch.kind in ("attn", "cross", "ffn") and not tail.has_norm:
            lines = (self.steps.line(end, fork) for end in (last.data, *branch.all_values))
            self._note_hidden_factors(branch, {node for line in lines for node, _ in line})
        return branch

    def _add_biases(self, product: Product, state: str) -> None:
        for operand in product.node.inputs:
            if operand is not product.weight and operand is not product.data:
                self.uses += [Use(n, BIASES.get(state, "unknown")) for n in operand.parameters]

    def _add_operand(self, node: Node, operand: Node, state: str) -> None:
        """A parameter that is neither a matrix nor part of a step."""
        role = BIASES.get(state, "unknown")
        if node.name not in ("add", "sub"):
            role = "router" if role == "score_bias" else "unknown"
        self.uses += [Use(name, role) for name in operand.parameters]

    def _walk(self, branch: Branch, start: str, with_masks: bool) -> None:
        fork = self.addition.fork
        pending: dict[Node, dict[str, Tensor | None]] = defaultdict(dict)
        pending[branch.last.data][start] = None
        while pending:
            node = max(pending, key=lambda each: each.id)
            states = pending.pop(node)
            if self.steps.root(node, fork) is fork:
                branch.entries += [(state, node) for state in states]
                for _, step in self.steps.line(node, fork):
                    self.uses += uses_of_step(step, "router" if "router" in states else "deep")
            elif node.id > fork.id:
                for state, mask in states.items():
                    branch.passed.append((state, node))
                    for operand, then, keeps_mask in self._follow(branch, node, state, mask):
                        if not operand.is_active and operand is not fork:
                            self._add_operand(node, operand, then)
                            continue
                        own = None
                        if with_masks and keeps_mask:
                            own = mask_before(node, mask, operand)
                        other = pending[operand].get(then, 0)
                        pending[operand][then] = (
                            None if own is None or other is None else own + other
                        )

    def _follow(
        self, branch: Branch, node: Node, state: str, mask: Tensor | None
    ) -> list[tuple[Node, str, bool]]:
        """The operands to go on to, in which state, and whether their values map to the node's."""
        if step := self.steps[node]:
            self.uses += uses_of_step(step, state)
            if step.kind == "norm":
                branch.norms.add(state)
            return [(step.source, state, True)]
        if product := product_at(node):
            branch.products.setdefault(product, {})[state] = mask
            self._add_biases(product, state)
            if product.has_window:
                branch.mixers.add("window")
            is_through = state in ("router", "score")
            return [(product.data, state if is_through else "deep", False)]
        factors = factors_of(node)
        if state in ("up", "gate"):
            if operands := attention_operands(node):
                self._note_attention(branch, node, operands[2])
                named = dict(zip(operands, ("query", "key", "value"), strict=True))
                return [(x, named.get(x, "score"), False) for x in node.inputs]
            for weights, values in (factors, factors[::-1]) if factors else ():
                if softmax := self._softmax_behind(weights, SOFTMAXES):
                    self._note_attention(branch, softmax, values)
                    return [(weights, "score", False), (values, "value", False)]
        if (
            factors
            and state == "score"
            and branch.attention
            and not attention_operands(branch.attention)
        ):
            softmax = branch.attention
            is_flipped = softmax.inputs[0].stride[softmax.args.get("dim", -1)] != 1
            query, key = factors[::-1] if is_flipped and min(node.shape[-2:]) > 1 else factors
            named = {query: "query", key: "key"}
            return [(x, named.get(x, "score"), False) for x in node.inputs]
        is_scan = node.name.startswith("cum") or "scan" in node.name
        if state in ("up", "gate", "value", "deep") or (is_scan and state == "router"):
            if attention_operands(node) or is_scan or (factors and state != "deep"):
                branch.mixers.add("scan")
                return [(operand, "deep", False) for operand in node.inputs]
        branch.is_cut = branch.is_cut or node.name in CUTS
        weigher = self._weights_of(node, state) if state != "score" else None
        is_linear = node.name in MOVES | JOINS or node.name in ("mul", "clamp")
        is_linear = is_linear and not (node.name == "clamp" and node.args.get("min") == 0)
        then = "gate" if state == "up" and not is_linear else state
        return [(x, "router" if x is weigher else then, True) for x in node.inputs]

    def _note_attention(self, branch: Branch, softmax: Node, values: Node) -> None:
        branch.attention, branch.values = softmax, values
        branch.all_values.append(values)

    def _softmax_behind(self, node: Node, names: set[str]) -> Node | None:
        """One of `names`, or an exponential that is then divided by something."""
        is_divided = False
        while node.id > self.addition.fork.id and not factors_of(node):
            is_exponential = node.name == "exp" and node.shape[-2:].count(1) == 0
            if node.name in names or (is_exponential and is_divided):
                return node
            active = [operand for operand in node.inputs if operand.is_active]
            is_divided = is_divided or (node.name in ("mul", "div") and len(active) == 2)
            if not active or node.name not in MOVES | GUARDS | {"mul", "div", "topk"}:
                break
            node = active[0]
        return None

    def _assign_roles(self, branch: Branch) -> None:
        parts = [
            (product, state, rows)
            for product, states in branch.products.items()
            for state, rows in _rows_by_state(product, states).items()
        ]
        states = [state for _, state, _ in parts]
        values = [product for product, state, _ in parts if state == "value"]
        if branch.attention and not branch.mixers:
            is_cross = values and not any(self.reaches(v.data, self.addition.fork) for v in values)
            prefix = "cross_" if is_cross else ""
            branch.kind = "cross" if is_cross else "attn"
            roles = {state: prefix + role for state, role in SHORT.items()}
            roles |= {"tail": prefix + "out", "gate": "router", "router": "router"}
            roles |= {"score": "router"}
        elif not branch.mixers and [s for s in sorted(states) if s != "router"] in (
            ["gate"],
            ["up"],
            ["gate", "up"],
        ):
            branch.kind = "ffn"
            gate = "ffn_gate" if "up" in states else "ffn"
            roles = {"tail": "ffn_out", "up": "ffn", "gate": gate, "router": "router"}
        else:
            is_conv = branch.mixers == {"window"} and branch.norms and not branch.attention
            branch.kind = "conv" if is_conv else "other"
            roles = {"tail": "out"}
        for product, state, rows in [(branch.last, "tail", rows_under(branch.last, None)), *parts]:
            is_head = len(branch.all_values) > 1 and state in SHORT
            count = sum(len(own) for _, s, own in parts if s == state) if is_head else len(rows)
            self.uses += _uses_of_matrix(product, roles.get(state, "unknown"), rows, count)


def _rows_by_state(product: Product, masks: dict[str, Tensor | None]) -> dict[str, set[int]]:
    """A row with two jobs has none that is known, except in x · sigmoid(x)."""
    with torch.no_grad():
        rows = {state: rows_under(product, mask) for state, mask in masks.items()}
    if "gate" in rows and "up" in rows:
        rows["up"] -= rows["gate"]
    for minor in ("router", "score"):  # Queries may also feed a position bias, or a gate.
        if minor in rows:
            rows[minor] -= set().union(*(rows[state] for state in rows if state != minor))
    if sum(map(len, rows.values())) > len(set().union(*rows.values())):
        return {"deep": rows_under(product, None)}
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


def agreed(values: list[float]) -> float:
    """NaN unless they are one number."""
    is_one = values and all(math.isclose(value, values[0], rel_tol=1e-6) for value in values)
    return values[0] if is_one else math.nan
