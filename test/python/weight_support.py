"""Weights in every format, each with the matrix that it stands for."""

import numpy as np
from dsl_support import BF16, E2M1_VALUES, E4M3, E8M0, nibbles, powers_of_two, small_integers

import gemmc as g


def draw_weight(kind, *shape, seed=0):
    """The arguments of a Weight, and its values. Its products with small integers sum exactly."""
    rng, (*stack, n, k) = np.random.default_rng([seed, *shape]), shape
    form, _, variant = kind.partition(" ")

    def spread(scales, rows, columns):
        return scales.astype(float).repeat(rows, -2).repeat(columns, -1)[..., :n, :k]

    if form == "bf16":
        values = small_integers(rng, shape, BF16)
        return {"format": form, "values": values}, values.astype(float)
    if form == "fp8":
        rows, columns = {"block": (128, 128), "channel": (1, k), "tensor": (n, k)}[variant]
        values = small_integers(rng, shape, E4M3)
        scales = powers_of_two(rng, (*stack, g.cdiv(n, rows), g.cdiv(k, columns)))
        dense = values.astype(float) * spread(scales, rows, columns)
        scales = scales if variant == "block" else scales.squeeze()
        return {"format": form, "values": values, "scales": scales}, dense
    values = rng.integers(0, 256, (*stack, n, k // 2), np.uint8)
    group = {"mxfp4": 32, "nvfp4": 16, "int4": 128 if variant else 32}[form]
    dtype = {"mxfp4": E8M0, "nvfp4": E4M3, "int4": BF16}[form]
    scales = powers_of_two(rng, (*stack, n, g.cdiv(k, group)), dtype)
    weight = {"format": form, "values": values, "scales": scales}
    dense = nibbles(values) - 8.0 if form == "int4" else E2M1_VALUES[nibbles(values)]
    if form == "mxfp4":
        weight["scales"] = scales.view(np.uint8)
    if form == "nvfp4":
        weight["global_scale"] = powers_of_two(rng, (*stack, 2))
        dense = dense * spread(weight["global_scale"][..., None], n // 2, k)
    if variant == "zeros":
        codes = rng.integers(0, 256, (*stack, scales.shape[-1], 4 * g.cdiv(n, 8)), np.uint8)
        weight["zero_points"] = codes.view(np.int32).swapaxes(-1, -2).copy()
        weight["values"] = values.view(np.int32)
        dense = dense + 8 - spread(nibbles(codes).swapaxes(-1, -2), 1, group)
    return weight, dense * spread(scales, 1, group)


def with_weights(device, function, *arguments, **keywords):
    """Calls on a device. Each dict among the keywords becomes a Weight there."""
    weights = {name: value for name, value in keywords.items() if isinstance(value, dict)}
    flat = {f"{name}.{key}": x for name, weight in weights.items() for key, x in weight.items()}

    def call(*placed, **named):
        for name, weight in weights.items():
            named[name] = g.Weight(**{key: named.pop(f"{name}.{key}") for key in weight})
        return function(*placed, **named)

    return device(call, *arguments, **keywords | flat)


def exact_rows(m, k, dtype=BF16, seed=0):
    """Rows that a scale of a power of two for each 128 takes to FP8 exactly."""
    rng = np.random.default_rng([seed, m, k])
    scales = powers_of_two(rng, (m, g.cdiv(k, 128))).repeat(128, 1)[:, :k]
    return (small_integers(rng, (m, k), np.float32) * scales).astype(dtype)
