"""Reading the collectives out of a compiled program."""

import collections
import re
from collections.abc import Iterator

import jax
import numpy as np

from demo_optax import _branches
from demo_optax.analysis import _hlo
from demo_optax.analysis.report import KINDS, Collective, Traffic

_COLLECTIVE = re.compile(f"(?:ragged-)?({'|'.join(KINDS)})(?:-start)?")
_MATMUL_CALL = r'custom_call_target="[^"]*(gemm|matmul|cudnn\$(?:conv|fmha))'


def traffic(compiled: jax.stages.Compiled) -> Traffic:
    """Lists every collective that a compiled step really runs.

    Branches are named "dense", "onebit", "local" and "sync" in the 1-bit optimizers, "local" and
    "sync" in `local_steps`, "update" in `accumulate` and "finite" in `apply_if_all_finite`. Those
    of any other conditional that communicates are "case0", "case1" and so on.

    Overlap is read from the compiler's schedule. On a CPU every collective blocks.

    Args:
        compiled: The result of `jax.jit(step).lower(*args).compile()`.

    Returns:
        A `Traffic`.

    Examples:
        >>> import jax, jax.numpy as jnp, demo_optax as dx
        >>> mesh = jax.make_mesh((2,), ("dp",))
        >>> x = jax.device_put(jnp.ones((2, 100)), jax.NamedSharding(mesh, jax.P("dp")))
        >>> dx.traffic(jax.jit(lambda x: x.sum(axis=0)).lower(x).compile())
        kind        axes  branch  bytes  received  times  overlap
        all-reduce  dp    always    400       400      1  exposed
    """
    if not isinstance(compiled, jax.stages.Compiled):
        raise TypeError(
            f"compiled is a {type(compiled).__name__}. Pass jax.jit(step).lower(*args).compile()."
        )
    text = compiled.as_text()
    if not text:
        raise ValueError("compiled has no text to read: its backend does not show its programs.")
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    meshes = [dict(s.mesh.shape) for s in shardings if isinstance(s, jax.NamedSharding)]
    reader = _Reader(text, max(meshes, key=len, default={}))
    found = tuple(reader.walk(reader.entry, (), 1))
    return Traffic(found, tuple(dict.fromkeys(reader.branches)), tuple(reader.mesh))


class _Reader:
    def __init__(self, text: str, mesh: dict[str, int]) -> None:
        self.computations, self.entry = _hlo.parse(text)
        self.mesh = mesh
        self.branches: list[str] = []
        partitions = re.search(r"num_partitions=(\d+)", text)
        self.devices = int(partitions[1]) if partitions else 1

    def walk(
        self, name: str, path: tuple[str, ...], times: int, hidden_by: int = 0
    ) -> Iterator[Collective]:
        computation = self.computations[name]
        for instruction in computation.values():
            if kind := _COLLECTIVE.fullmatch(instruction.opcode):
                groups = _hlo.device_groups(instruction, self.devices)
                if (devices := max(len(set(group)) for group in groups)) > 1:
                    size = sum(computation[operand].bytes for operand in instruction.operands)
                    overlap = hidden_by or self._matmuls_in_flight(instruction, computation)
                    axes = self._axes(groups)
                    yield Collective(kind[1], axes, devices, size, "/".join(path), times, overlap)
            elif instruction.opcode == "conditional":
                yield from self._walk_branches(instruction, path, times)
            elif not instruction.opcode.endswith(("-done", "-update")):
                trips = int(instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1)
                overlap = hidden_by or self._matmuls_in_flight(instruction, computation)
                for callee in instruction.callees:
                    yield from self.walk(callee, path, times * trips, overlap)

    def _walk_branches(
        self, conditional: _hlo.Instruction, path: tuple[str, ...], times: int
    ) -> list[Collective]:
        callees = conditional.callees[:: -1 if self._is_if(conditional) else 1]
        names = [self._branch_name(callee, path) for callee in callees]
        known = len(self.branches)
        found: list[Collective] = []
        for i, (callee, name) in enumerate(zip(callees, names, strict=True)):
            inner, place = (*path, name or f"case{i}"), len(self.branches)
            sent = list(self.walk(callee, inner, times))
            # Beside several named ones, an idle branch leaves the step to another conditional.
            if name or sent or sum(map(bool, names)) < 2:
                self.branches.insert(place, "/".join(inner))
            found += sent
        # An unnamed choice that never communicates is no branch of the traffic.
        if not (found or any(names)):
            del self.branches[known:]
        return found

    @staticmethod
    def _is_if(conditional: _hlo.Instruction) -> bool:
        """Whether the true branch, which is case 1, is listed first."""
        return "true_computation=" in conditional.attributes

    def _branch_name(self, name: str, path: tuple[str, ...]) -> str | None:
        """The next named scope, by a vote: merging instructions loses some of their scopes."""
        depth = sum(not part.startswith("case") for part in path)
        votes: collections.Counter[str] = collections.Counter()
        for instruction in self.computations[name].values():
            scopes = _branches.declared(instruction.attribute(r'op_name="(.*?)"') or "")
            votes.update(branch.name for branch in scopes[depth : depth + 1])
        return max(votes, key=votes.__getitem__, default=None)

    def _axes(self, groups: list[list[int]]) -> tuple[str, ...]:
        if not self.mesh:
            return ()
        positions = np.unravel_index(np.array(groups), tuple(self.mesh.values()))
        crossed = [bool(np.ptp(position, axis=1).any()) for position in positions]
        return tuple(name for name, crosses in zip(self.mesh, crossed, strict=True) if crosses)

    def _matmuls_in_flight(self, start: _hlo.Instruction, computation: _hlo.Computation) -> int:
        if not start.opcode.endswith("-start") or '"is_sync":true' in start.attributes:
            return 0
        matmuls = 0
        for later in list(computation.values())[list(computation).index(start.name) + 1 :]:
            if start.name in later.operands:
                break
            matmuls += self._has_matmul(later)
        return matmuls

    def _has_matmul(self, instruction: _hlo.Instruction) -> bool:
        if instruction.opcode in ("dot", "convolution") or instruction.attribute(_MATMUL_CALL):
            return True
        called = (self.computations[name].values() for name in instruction.callees)
        return any(self._has_matmul(inner) for body in called for inner in body)
