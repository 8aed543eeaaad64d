"""Holds --config and the file audit to what inspect finds, in each transformers family that builds.

Usage: tests/python/run compare_families.py [FAMILY...]

A reading is right, or refused, or told: a note names the very thing that is wrong. Any other
difference is silent, and makes the exit code 1.
"""

import collections
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import deepnorm
import deepnorm.torch as dn
import torch
import transformers
from families import example_for, tiny_config
from safetensors.torch import save_file
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

LAYERS = 4
MOST_PARAMETERS = 30e6
MATRICES = {"q", "k", "v", "out", "ffn", "ffn_gate", "ffn_out"}


def build(family):
    """First with heads that are together wider than the stream, which tells more sizes apart."""
    for head_size in (32, 16):
        try:
            config = tiny_config(family, LAYERS, head_size=head_size)
            with torch.device("meta"):
                if transformers.AutoModel.from_config(config).num_parameters() > MOST_PARAMETERS:
                    return None
            model = transformers.AutoModel.from_config(config).eval()
            example = example_for(model)
            with torch.no_grad():
                model(**example)
            return model, example
        except Exception:  # It needs other inputs, other packages, or sizes that fit each other.
            continue
    return None


def differences(plan, seen):
    """Each with the words that would tell the user of it."""
    sides = [side for side in ("encoder", "decoder") if plan[side]]
    if len(sides) != len(seen["stacks"]):
        yield f"{len(sides)} stacks for {len(seen['stacks'])}", ["--arch"]
        return
    notes = " ".join(text for _, text in plan.messages)
    for index, (side, stack) in enumerate(zip(sides, seen["stacks"], strict=True)):
        if plan[side]["sublayers"] != stack["sublayers"]:
            yield f"K {plan[side]['sublayers']} for {stack['sublayers']}", ["--pattern"]
        sites = stack["norm_sites"]
        each = sites if sites and isinstance(sites[0], list) else [sites]
        if (
            all("sum" in own for own in each) == ("is not post-norm" in notes)
            or "does not say where" in notes
        ):
            yield f"norm sites {each[-1]}", ["does not say where"]
        if any("output" in own for own in each) != ("norm on a branch's output" in notes):
            yield f"output norm {each[-1]}", ["does not say where"]
        found = collections.defaultdict(set)
        for tensor in seen["tensors"]:
            if tensor["stack"] != index or "other" in stack["branches"][tensor["sublayers"][0]]:
                continue  # A plan lists no tensors of such a branch.
            if tensor["role"].removeprefix("cross_") in MATRICES:
                found[tensor["role"]].add(tuple(tensor["shape"]))
        planned = {t["role"]: tuple(t["shape"]) for t in plan["tensors"] if t["stack"] == side}
        if "ffn" in found and ("ffn_gate" in found) != ("ffn_gate" in planned):
            yield f"gate {'ffn_gate' in found}", ["--activation"]
        for role, shapes in found.items():
            if role in planned and shapes != {planned[role]}:
                words = ["--ffn", "dense layers"] if "ffn" in role else ["--heads", "--head-size"]
                words += [] if "ffn" in role else ["latent", "state-space"]
                yield f"{role} {planned[role]} for {sorted(shapes)}", words


def compare_config(config, seen):
    try:
        plan = deepnorm.plan(config=config)
    except deepnorm.InputError as error:
        if "Give --arch" not in str(error):
            return "refused", [str(error)]
        try:
            plan = deepnorm.plan(config=config, arch=seen["arch"])
        except deepnorm.InputError as error:
            return "refused", [str(error)]
    notes = " ".join(text for _, text in plan.messages) + str(plan["warnings"])
    found = {what: any(word in notes for word in words) for what, words in differences(plan, seen)}
    silent = [what for what, is_told in found.items() if not is_told]
    return ("silent", silent) if silent else ("told" if found else "right", list(found))


def draw(model, seen, beta_on_values):
    """DeepNorm's weights by the roles that inspect found, wherever the model's norms sit."""
    stacks = {stack["stack"]: stack for stack in seen["stacks"]}
    patterns = {f"{side}_pattern": stack["pattern"] for side, stack in stacks.items()}
    constants = deepnorm.calc(arch=seen["arch"], N=seen["N"], M=seen["M"], **patterns)
    config = model.config
    head_size = config.hidden_size / config.num_heads if config.model_type == "gpt_neo" else 1
    unscaled_root = getattr(config, "d_kv", head_size) ** 0.5  # These leave it to the queries.
    for tensor in seen["tensors"]:
        role = tensor["role"].removeprefix("cross_")
        if role not in MATRICES:
            continue
        beta = constants[seen["stacks"][tensor["stack"]]["stack"]]["beta"]
        gain = 1 if role in "qk" or (role == "v" and not beta_on_values) else beta
        gain /= unscaled_root if role == "q" else 1
        weight = model.get_parameter(tensor["name"]).data.movedim(tensor["axis"] or 0, 0)
        for start, stop in tensor["rows"] or [(0, None)]:
            weight[start:stop].normal_(0, gain * (2 / sum(tensor["shape"])) ** 0.5)


def compare_audit(model, config, seen, folder):
    """Right weights must not fail on their gains, and unscaled values must not pass."""
    results = []
    for is_right in (True, False):
        draw(model, seen, is_right)
        path = Path(folder, "model.safetensors")
        save_file({name: p.data.contiguous() for name, p in model.named_parameters()}, path)
        for settings in {}, {"config": config}:
            try:
                audit = deepnorm.audit(path, **settings)
            except deepnorm.InputError:
                results.append("refused")
                continue
            wrong = [finding["cause"] for finding in audit["findings"] if finding["roles"]]
            if wrong if is_right else audit["verdict"] == "pass":
                what = f"right weights fail, {wrong}" if is_right else "unscaled values pass"
                return "silent", [f"{what}, {'with' if settings else 'without'} --config"]
            results.append("told" if audit["verdict"] == "inconclusive" else "right")
    return next(each for each in ("right", "told", "refused") if each in results), []


def compare(family):
    """The outcome for the config and for the audit, each with its details."""
    torch.manual_seed(0)
    if not (built := build(family)):
        return {"build": ("not built", [])}
    model, example = built
    seen = dn.inspect(model, example)
    if not seen["arch"]:
        return {"inspect": ("no one model", [f"{len(seen['stacks'])} stacks"])}
    config = model.config.to_diff_dict()
    outcomes = {"config": compare_config(config, seen)}
    has_values = any(tensor["role"] == "v" for tensor in seen["tensors"])
    if has_values and not seen["unknown"]:
        with tempfile.TemporaryDirectory() as folder:
            outcomes["audit"] = compare_audit(model, config, seen, folder)
    return outcomes


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    totals = collections.Counter()
    for name in sys.argv[1:] or MODEL_MAPPING_NAMES:
        for part, (outcome, details) in compare(name).items():
            totals[part, outcome] += 1
            if outcome != "right":
                print(f"{name}: {part} {outcome}: {'; '.join(details)}", flush=True)
    for (part, outcome), count in sorted(totals.items()):
        print(f"{count:4} {part}: {outcome}")
    sys.exit(any(outcome == "silent" for _, outcome in totals))
