"""Records each family's leaves, and how MaxText's own Muon reads them.

python -m tests.architectures.record_maxtext llama3.1-8b "gemma4-e2b scan_layers=False" ...

Run it in MaxText's environment.
"""

import gzip
import json
import sys

import jax
from flax import nnx

from tests.launch import ROOT

RECORD = ROOT / "tests/data/architectures/maxtext.jsonl.gz"


def leaves(model_name):
    from maxtext.configs import pyconfig  # noqa: PLC0415
    from maxtext.utils import maxtext_utils, model_creation_utils, muon_utils  # noqa: PLC0415

    flags = ["attention=dot_product", "skip_jax_distributed_system=True", "log_config=False"]
    config = pyconfig.initialize(["", *f"model_name={model_name}".split(), *flags])
    mesh = maxtext_utils.get_mesh_from_config(config)
    _, model = model_creation_utils.create_nnx_abstract_model(config, mesh)
    theirs = muon_utils.get_muon_weight_dimension_numbers(model, config)
    found = {}
    for (path, box), (_, numbers) in zip(
        nnx.to_flat_state(nnx.state(model, nnx.Param)), nnx.to_flat_state(theirs), strict=True
    ):
        known = box.get_metadata()
        metadata = {
            key: known[key]
            for key in ("out_sharding", "partition_name", "param_scan_axis")
            if key in known
        }
        stacks = muon_utils.get_scan_axes(box)
        found["/".join(map(str, path))] = [box.shape, metadata, numbers, stacks]
    return found


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    for name in sys.argv[1:]:
        line = json.dumps([name, leaves(name)], separators=(",", ":"), default=list)
        with gzip.open(RECORD, "at", encoding="utf-8") as file:
            print(line, file=file)
