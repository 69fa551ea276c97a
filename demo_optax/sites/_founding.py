"""Starting a run in an empty store."""

import functools
import secrets
from collections.abc import Mapping
from typing import Any

from demo_optax.sites import _records, _snapshots
from demo_optax.sites._blobs import Progress
from demo_optax.sites._follower import Lead, Reader
from demo_optax.sites._records import Run, Snapshot
from demo_optax.sites._store import Store


def found(store: Store, lead: Lead, reader: Reader, draft: Run, files: Mapping[str, bytes]) -> Run:
    """The run that starts from this reader's weights, or another site's if that one is first."""
    progress: Any = store and Progress(store, "Uploading the first weights", draft.shared_bytes)
    write = functools.partial(_snapshots.write_start, store, draft, progress=progress)
    start = Snapshot([lead(functools.partial(write, leaf)) for leaf in reader.shared_leaves()])
    records, id = _snapshots.file_records(files), 1 + secrets.randbelow(2**31 - 1)
    run = _records.replace(draft, id=id, start=start, files=records)
    return lead(lambda: _snapshots.found_run(store, run, files))
