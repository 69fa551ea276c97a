"""What a distributed state has yet to apply, read from its documented format with NumPy alone."""

import json

import jax
import numpy as np
import scipy.fft

import demo_optax as dx


def layout(state):
    (text,) = state.layout.values()
    return json.loads(bytes(text))


def demo(state, shapes):
    """For tiles that divide the shards, and so lie as on the whole leaf."""
    owed = {}
    for name, (_, _, tile, _) in zip(shapes, layout(state)["leaves"], strict=True):
        tiles = state.residual[name].mean(axis=0)
        grid, rank = tiles.shape[:-1], len(tile)
        tiles = scipy.fft.idctn(tiles.reshape(*grid, *tile), axes=range(-rank, 0), norm="ortho")
        owed[name] = tiles.transpose(np.arange(2 * rank).reshape(2, -1).T.ravel()).reshape(
            shapes[name]
        )
    return owed


def onebit(state, shapes):
    """The workers' mean error plus the servers', for leaves split along their first axis."""

    def error(stored, scale):
        return np.where(stored == 0, 0, stored - scale * np.sign(stored))

    names, owed, workers = list(shapes), {}, len(state.position)
    for members in layout(state)["buffers"]:
        members = [names[i] for i in members]
        scales = state.scales[members[0]].reshape(workers, -1, 2)
        worker, server = (
            np.concatenate([tree[name].reshape(*scales.shape[:2], -1) for name in members], axis=2)
            for tree in (state.worker, state.server)
        )
        total = error(worker, scales[..., :1]).mean(axis=0)
        segments = error(server, scales[..., 1:])[..., : -(-total.shape[1] // workers)]
        total += np.hstack(segments)[:, : total.shape[1]]
        ends = np.cumsum([np.prod(shapes[name]) // len(total) for name in members])
        for name, part in zip(members, np.split(total, ends[:-1], axis=1), strict=True):
            owed[name] = part.reshape(shapes[name])
    return owed


def means(*fields):
    return lambda state, _: jax.tree.map(
        lambda x: x.mean(axis=0), [getattr(state, f) for f in fields]
    )


READERS = {
    dx.ScaleByDemoState: demo,
    dx.OneBitErrors: onebit,
    dx.MuonState: means("mu"),
    dx.ZeroOneAdamState: means("offset", "mu_offset"),
    dx.LocalStepsState: means("progress"),
    dx.exchange.LowRankState: means("error"),
}


def of(state, shapes):
    found = []

    def read(node):
        found.extend(fn(node, shapes) for kind, fn in READERS.items() if isinstance(node, kind))

    jax.tree.leaves(state, is_leaf=lambda node: bool(read(node)))
    return found
