"""1-bit LAMB in float64 NumPy, for a replicated "b" and a "w" whose rows lie on two shards."""

import numpy as np


def quantize(x):
    return np.sqrt(np.mean(x**2)) * np.where(x >= 0, 1, -1)


class Exchange:
    def __init__(self):
        self.worker = self.server = 0.0

    def mean(self, rows):
        owed = rows.reshape(len(rows), -1) + self.worker
        sent = np.stack(list(map(quantize, owed)))
        served = sent.mean(axis=0) + self.server
        mean = np.concatenate(list(map(quantize, np.split(served, len(rows)))))
        self.worker, self.server = owed - sent, served - mean
        return mean.reshape(rows.shape[1:])


def on_two_shards(params, grads, rate, freeze_step, weight_decay):
    """Each shard is a buffer of one leaf, whose momentum's scale then cancels."""
    pieces = {"b": 1, "w": 2}
    return {
        n: _leaf(params[n], grads[n], pieces[n], rate, freeze_step, weight_decay) for n in pieces
    }


def _leaf(x, grads, pieces, rate, freeze_step, decay, b1=0.9, b2=0.999, eps=1e-8):
    x, exchanges, norm = x.astype(np.float64), [Exchange() for _ in range(pieces)], np.linalg.norm
    m = v = fresh = average = 0.0
    factor = 1.0
    for t, g in enumerate(grads.astype(np.float64), start=1):
        old = m
        if t <= freeze_step:
            m, v = b1 * m + (1 - b1) * g.mean(axis=0), b2 * v + (1 - b2) * g.mean(axis=0) ** 2
            root = np.sqrt(v / (1 - b2**t)) + eps
        else:
            parts = zip(exchanges, np.split(b1 * m + (1 - b1) * g, pieces, axis=1), strict=True)
            m = np.concatenate([exchange.mean(part) for exchange, part in parts])
        fresh = b2 * fresh + (1 - b2) * ((m - b1 * old) / (1 - b1)) ** 2
        adam = m / (1 - b1**t) / root
        adam = adam if t <= freeze_step else adam.clip(-1, 1)
        step = adam + decay * x
        if t <= freeze_step:
            coefficient = np.clip(norm(x) / norm(step), 0.01, 10)
            average = 0.9 * average + 0.1 * coefficient
        else:
            share = min(1, norm(adam) / norm(step))
            wanted = share * np.max(root / (np.sqrt(fresh / (1 - b2**t)) + eps)) + 1 - share
            factor = np.clip(np.clip(wanted, 0.5, 4), 0.9 * factor, 1.1 * factor)
            coefficient = average / (1 - 0.9**freeze_step) * factor
        x = x - rate * coefficient * step
    return x
