"""Follows a saved plan in JAX. The parameters are a flat dict, by the plan's names and shapes."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

Parameters = dict[str, jax.Array]


def initialized(parameters: Parameters, plan: dict[str, Any], key: jax.Array) -> Parameters:
    """`parameters` are as your own code drew them."""
    result = {}
    for tensor in plan["tensors"]:
        values, init = jnp.asarray(parameters[tensor["name"]]), tensor["init"] or {}
        key, own = jax.random.split(key)
        noise = jax.random.normal(own, values.shape, values.dtype)
        if "rms" in init:
            values *= init["rms"] / jnp.sqrt(jnp.mean(values**2))
        elif "std" in init:
            values = init["mean"] + init["std"] * noise
        for part in init.get("parts", ()):
            for start, end in part["rows"]:
                rows = (slice(None),) * init["axis"] + (slice(start, end),)
                values = values.at[rows].set(part["mean"] + part["std"] * noise[rows])
        result[tensor["name"]] = values
    return result


def adamw(
    plan: dict[str, Any], lr: optax.ScalarOrSchedule, eps: float = 1e-8, weight_decay: float = 0
) -> optax.GradientTransformation:
    def scaled(tensor: dict[str, Any]) -> optax.GradientTransformation:
        decay = weight_decay * tensor["weight_decay_multiplier"]
        own = optax.adamw(lr, eps=eps * tensor["eps_multiplier"], weight_decay=decay)
        return optax.chain(own, optax.scale(tensor["lr_multiplier"]))

    keys = "lr_multiplier", "eps_multiplier", "weight_decay_multiplier"
    labels = {tensor["name"]: str([tensor[key] for key in keys]) for tensor in plan["tensors"]}
    return optax.multi_transform({labels[t["name"]]: scaled(t) for t in plan["tensors"]}, labels)
