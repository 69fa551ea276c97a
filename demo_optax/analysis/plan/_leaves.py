"""What an optimizer does with each leaf."""

import dataclasses

import jax
import optax

from demo_optax._base import _notes, _trees
from demo_optax._layout import _shards
from demo_optax.analysis.report import table
from demo_optax.workers.distribute import Distributor


@dataclasses.dataclass(frozen=True)
class Leaf:
    path: str
    shape: tuple[int, ...]
    rule: str
    tile: tuple[int, ...] | None
    upload: int | None


class Leaves(tuple[Leaf, ...]):
    def __repr__(self) -> str:
        def sizes(shape: tuple[int, ...] | None) -> str:
            return "×".join(map(str, shape or ()))

        rows = [
            (x.path, sizes(x.shape), x.rule, sizes(x.tile), "" if x.upload is None else x.upload)
            for x in self
        ]
        return table(("leaf", "shape", "rule", "tile", "upload"), rows)


def notes(distributor: Distributor, params: optax.Params) -> _notes.Notes:
    worker = distributor.placement(params).worker
    nowhere = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with nowhere, _shards.inside(worker), _notes.listen() as found:
        jax.eval_shape(lambda params: distributor.tx.init(params), params)
    return found


def read(distributor: Distributor, params: optax.Params) -> Leaves:
    found, leaves = notes(distributor, params), []
    for path, leaf in jax.tree.leaves_with_path(params):
        name = _trees.param_name(path)
        facts = found.get(name, {})
        rule = facts.get("rule", facts.get("exchange", ""))
        tile, upload = facts.get("tile"), facts.get("upload")
        leaves.append(Leaf("/".join(name), leaf.shape, rule, tile, upload))
    return Leaves(leaves)
