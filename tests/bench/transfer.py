"""Carries a tuned small model to one that is 4 times as wide and 8 times as deep, by each rule.

    tests/python/run ../bench/transfer.py train FAMILY [RULE...]   adds to data/transfer.csv
    tests/python/run ../bench/transfer.py report                   prints the manual's table
    tests/python/run ../bench/transfer.py plot FILE.svg            needs matplotlib

A run that the file has already is not repeated. All of them take about two hours of one core.
"""

import csv
import logging
import math
import pydoc_data.topics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import deepnorm.torch as dn
import torch
import transformers
from torch import Tensor, nn

RESULTS = Path(__file__).parents[2] / "data/transfer.csv"
BASE, TARGET, HEAD_SIZE = (2, 32), (16, 128), 16
STEPS, WARMUP, BATCH, SEQUENCE, DECAY, SEEDS = 300, 20, 12, 32, 0.1, (0, 1)
RULES = {
    "gpt2": ("stock", "own", "completep", "measured"),
    "llama": ("stock", "own", "completep", "measured"),
    "openai-gpt": ("stock", "deepnorm"),
}
# Python's own manual, as bytes. Every tenth piece is held out.
TEXT = " ".join(" ".join(pydoc_data.topics.topics.values()).split()).encode("ascii", "ignore")
PIECES = torch.tensor(list(TEXT[: len(TEXT) // 1000 * 1000])).view(-1, 1000)
HELD_OUT = torch.arange(len(PIECES)) % 10 == 0


def build(family: str, layers: int, width: int) -> nn.Module:
    settings: dict[str, Any] = {"vocab_size": 128, "max_position_embeddings": SEQUENCE}
    settings |= {"num_hidden_layers": layers, "hidden_size": width}
    settings |= {"num_attention_heads": width // HEAD_SIZE, "bos_token_id": 0, "eos_token_id": 0}
    if family == "llama":
        settings |= {"intermediate_size": 3 * width, "use_cache": False}
    else:
        settings |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        settings |= {"activation_function": "gelu", "use_cache": False}
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def batch(
    generator: torch.Generator, held_out: bool = False, size: int = BATCH
) -> dict[str, Tensor]:
    pieces = PIECES[held_out == HELD_OUT]
    ends = len(pieces), 1000 - SEQUENCE
    rows, starts = (torch.randint(n, (size, 1), generator=generator) for n in ends)
    ids = pieces[rows, starts + torch.arange(SEQUENCE)]
    return {"input_ids": ids, "labels": ids}


def plan_for(family: str, rule: str, model: nn.Module, seed: int) -> Any:
    example = batch(torch.Generator().manual_seed(seed))
    if rule in ("base", "stock"):  # At its own size, a plan only keeps the vectors from decay.
        return dn.plan(model, example, base=model, scheme="own")
    if rule != "measured":
        return dn.plan(model, example, base=build(family, *BASE), scheme=rule)

    def make(layers: int, width: int) -> tuple[nn.Module, torch.optim.Optimizer]:
        own = build(family, layers, width)
        return own, torch.optim.AdamW(own.parameters(), weight_decay=0)

    reach = dn.verify(make, example, sizes=[BASE, TARGET], seed=seed)
    return dn.plan(model, example, reach=reach)


def train(family: str, rule: str, lr: float, seed: int) -> float:
    torch.manual_seed(seed)
    model = build(family, *(BASE if rule == "base" else TARGET))
    plan = plan_for(family, rule, model, seed)
    dn.apply(model, plan)
    options = {"weight_decay": DECAY, "betas": (0.9, 0.95), "fused": True}
    optimizer = dn.optimizer(torch.optim.AdamW, model, plan, lr=lr, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP, 1 - 0.9 * step / STEPS)
    )
    generator = torch.Generator().manual_seed(100 + seed)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(**batch(generator)).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return float(model(**batch(torch.Generator().manual_seed(9), True, 256)).loss)


def results() -> dict[tuple[str, str], dict[float, list[float]]]:
    """For each family and rule, the seeds' losses at each rate."""
    found: dict[tuple[str, str], dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in csv.DictReader(RESULTS.read_text(encoding="utf-8").splitlines()):
        found[row["family"], row["rule"]][float(row["lr"])].append(float(row["loss"]))
    return found


def mean(losses: list[float]) -> float:
    return sum(losses) / len(losses) if all(map(math.isfinite, losses)) else math.inf


def best_rate(family: str, rule: str, start: float) -> float:
    """Goes by factors of 2 until both neighbours are worse."""

    def loss_at(lr: float) -> float:
        for seed in SEEDS[len(results()[family, rule][lr]) :]:
            line = f"{family},{rule},{lr:.10g},{seed},{train(family, rule, lr, seed):.4f}\n"
            with RESULTS.open("a", encoding="utf-8") as file:
                file.write(line)
        return mean(results()[family, rule][lr])

    while (best := min((start, start / 2, start * 2), key=loss_at)) != start:
        start = best
    return best


def report() -> None:
    found = results()
    print("| family | rule | loss at the base's rate | best rate over the base's | best loss |")
    print("|---|---|---|---|---|")
    for family, rules in RULES.items():
        tuned = min(found[family, "base"], key=lambda lr: mean(found[family, "base"][lr]))
        for rule in ("base", *rules):
            own = found[family, rule]
            if best := min(own, key=lambda lr: mean(own[lr]), default=None):
                seeds = [" and ".join(f"{loss:.2f}" for loss in own[lr]) for lr in (tuned, best)]
                print(f"| {family} | {rule} | {seeds[0]} | {best / tuned:g} | {seeds[1]} |")


def plot(path: str) -> None:
    from matplotlib import pyplot

    found = results()
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "transfer"}
    figure, panels = pyplot.subplots(1, len(RULES), figsize=(10, 3.4), layout="constrained")
    names = {"base": "the base, 2 × 32", "stock": "16 × 128, stock"}
    colours = {"base": "0.5", "stock": "C3", "own": "C0", "completep": "C1", "measured": "C2"}
    for panel, (family, rules) in zip(panels, RULES.items(), strict=True):
        for rule in ("base", *rules):
            own = found[family, rule]
            rates, style = sorted(own), "o--" if rule == "base" else "o-"
            losses = [mean(own[lr]) for lr in rates]
            label, colour = names.get(rule, rule), colours.get(rule, "C4")
            panel.semilogx(rates, losses, style, color=colour, label=label, markersize=4)
            if rule == "base":
                panel.axvline(rates[losses.index(min(losses))], color="0.85", zorder=0)
        panel.set(title=family, xlabel="learning rate", ylabel="held-out loss")
    lines = {line.get_label(): line for panel in panels for line in panel.lines}
    named = [line for label, line in lines.items() if not label.startswith("_")]
    figure.legend(handles=named, loc="outside lower center", ncols=len(named))
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(command: str, *words: str) -> None:
    if command != "train":
        return report() if command == "report" else plot(*words)
    family, *rules = words
    if not RESULTS.exists():
        RESULTS.write_text("family,rule,lr,seed,loss\n", encoding="utf-8")
    tuned = best_rate(family, "base", 2**-8)
    for rule in rules or RULES[family]:
        best_rate(family, rule, tuned)
        if (family, rule) == ("openai-gpt", "stock"):  # It stalls there, which hides the way down.
            best_rate(family, rule, tuned / 16)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("deepnorm").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    main(*sys.argv[1:])
