"""DeMo in float64 NumPy, straight from the paper's equations, sharing no code with the library."""

import functools
import itertools

import ml_dtypes
import numpy as np
import scipy.fft


def bfloat16(x):
    return np.asarray(x, np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)


def quantize(values, bits):
    if bits == 32:
        return values
    if bits == 16:
        return bfloat16(values)
    if bits == 1:
        return bfloat16(np.abs(values).mean()) * np.where(values >= 0, 1, -1)
    step = bfloat16(np.abs(values).max() / 127)
    return step * np.clip(np.round(values / step), -127, 127)


def dct(side, step):
    return scipy.fft.dct(np.eye(side), axis=0, norm="ortho")


def identity(side, step):
    return np.eye(side)


def decoded_momenta(
    grads,
    tile,
    basis=dct,
    decay=0.999,
    top_k=32,
    alpha=1.0,
    value_bits=16,
    average="senders",
    selection="largest",
):
    """M* at each step, for gradients shaped [steps, workers, ...]."""
    shape = grads.shape[2:]
    padding = [(0, 0), (0, 0), *((0, -size % side) for size, side in zip(shape, tile, strict=True))]
    grads = np.pad(grads.astype(np.float64), padding)
    starts = [range(0, size, side) for size, side in zip(shape, tile, strict=True)]
    momenta, results = np.zeros_like(grads[0]), np.zeros_like(grads[:, 0])
    for step, step_grads in enumerate(grads):
        projection = functools.reduce(np.kron, [basis(side, step) for side in tile])
        momenta = decay * momenta + step_grads
        for corner in itertools.product(*starts):
            block = tuple(slice(a, a + side) for a, side in zip(corner, tile, strict=True))
            total, senders = np.zeros((2, len(projection)))
            for momentum in momenta:
                coefficients = projection @ momentum[block].ravel()
                kept = np.argsort(-np.abs(coefficients))[:top_k]
                if selection == "groups":
                    sizes = np.abs(coefficients)
                    kept = [j + top_k * np.argmax(sizes[j::top_k]) for j in range(top_k)]
                sent = np.zeros_like(total)
                sent[kept] = quantize(coefficients[kept], value_bits)
                momentum[block] -= alpha * (projection.T @ sent).reshape(tile)
                total += sent
                senders[kept] += 1
            mean = total / (np.maximum(senders, 1) if average == "senders" else len(momenta))
            results[step][block] = (projection.T @ mean).reshape(tile)
    return results[(slice(None), *map(slice, shape))]


def newton_schulz(matrix):
    """Five steps with Jordan et al.'s coefficients."""
    x = matrix / np.linalg.norm(matrix)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


def muon(matrix):
    x = newton_schulz(matrix)
    return x / np.sqrt(np.mean(x**2))


def local_muon(grads, beta):
    """Each worker's orthogonalised Nesterov momentum, bias-corrected as in Dozat's NAdam."""
    momenta, directions = 0.0, []
    for t, step_grads in enumerate(grads.astype(np.float64), start=1):
        momenta = beta * momenta + (1 - beta) * step_grads
        ahead = beta * momenta / (1 - beta ** (t + 1)) + (1 - beta) * step_grads / (1 - beta**t)
        directions.append([newton_schulz(matrix) for matrix in ahead])
    return np.array(directions)
