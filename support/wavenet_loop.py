"""WaveNet as a plain NumPy loop: the benchmark's peer in float32, and the tests' in float64."""

import numpy as np


def create_random_weights(seed, dilations, residual_dim, skip_dim, level_count):
    rng = np.random.default_rng(seed)
    layer_count = len(dilations)

    def create_matrix(*shape, gain=1.0):
        return (gain * rng.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)

    return {
        "embed_prev": create_matrix(residual_dim, level_count, gain=0.7 * np.sqrt(level_count)),
        "embed_cur": create_matrix(residual_dim, level_count, gain=0.7 * np.sqrt(level_count)),
        "Wprev": create_matrix(layer_count, 2 * residual_dim, residual_dim),
        "Wcur": create_matrix(layer_count, 2 * residual_dim, residual_dim),
        "Bh": create_matrix(layer_count, 2 * residual_dim),
        "Wres": create_matrix(layer_count, residual_dim, residual_dim),
        "Bres": create_matrix(layer_count, residual_dim),
        "Wskip": create_matrix(layer_count, skip_dim, residual_dim),
        "Bskip": create_matrix(layer_count, skip_dim),
        "Wzs": create_matrix(level_count, skip_dim),
        "Bzs": create_matrix(level_count),
        "Wza": create_matrix(level_count, level_count, gain=2.0),
        "Bza": create_matrix(level_count),
        "dilations": np.array(dilations),
    }


def run_wavenet_loop(weights, conditioning, selectors, dtype=np.float64, forced_indexes=None):
    """Returns the sampled indexes and their distributions.

    `forced_indexes`, if given, are fed back in place of the samples (teacher forcing).
    """
    arrays = {name: array.astype(dtype) for name, array in weights.items()}
    residual_dim, level_count = arrays["embed_cur"].shape
    names = "Wprev", "Wcur", "Bh", "Wres", "Bres", "Wskip", "Bskip"
    histories = [np.zeros((dilation, residual_dim), dtype) for dilation in weights["dilations"]]
    layers = list(zip(histories, *(arrays[name] for name in names)))
    previous = last = level_count // 2
    indexes, probabilities = [], []
    for t, (layer_conditioning, selector) in enumerate(zip(conditioning, selectors)):
        x, skip = np.tanh(arrays["embed_prev"][:, previous] + arrays["embed_cur"][:, last]), 0
        for (history, w_prev, w_cur, b_h, w_res, b_res, w_skip, b_skip), condition in zip(
            layers, layer_conditioning
        ):
            a = w_prev @ history[t % len(history)] + w_cur @ x + b_h + condition
            history[t % len(history)] = x
            h = np.tanh(a[:residual_dim]) / (1 + np.exp(-a[residual_dim:]))
            x = x + w_res @ h + b_res
            skip = skip + w_skip @ h + b_skip
        z = (
            arrays["Wza"] @ np.maximum(arrays["Wzs"] @ np.maximum(skip, 0) + arrays["Bzs"], 0)
            + arrays["Bza"]
        )
        p = np.exp(z - z.max())
        p /= p.sum()
        indexes.append(min(np.searchsorted(np.cumsum(p), selector, "right"), level_count - 1))
        probabilities.append(p)
        previous, last = last, indexes[-1] if forced_indexes is None else forced_indexes[t]
    return np.array(indexes), np.array(probabilities)
