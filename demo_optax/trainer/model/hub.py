"""Finding a model's files, in a folder or on the hub."""

import fnmatch
import json
import re
from pathlib import Path

import huggingface_hub
import huggingface_hub.utils

# All that transformers reads beside the weights, and the terms that must travel with a model.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*",
    "[Nn][Oo][Tt][Ii][Cc][Ee]*",
    "*USE_POLICY*",
    "COPYING*",
)
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def is_small_file(name: str) -> bool:
    """Only such a name ever becomes a path, since names come from stores too."""
    is_plain = re.fullmatch(r"\w[\w .-]*", name) and not name.endswith(".py")
    return bool(is_plain) and any(fnmatch.fnmatchcase(name, pattern) for pattern in _SMALL_FILES)


def _fetch(model: str, names: list[str]) -> Path:
    """A folder with those of the files that the model has."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=names))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"--model {model} is no folder, and the hub did not give it "
            f"({str(error).strip().splitlines()[0]}). Check its name, which has the form "
            "OWNER/MODEL. For a gated model, accept its licence and run `hf auth login`."
        ) from None


def small_files(model: str) -> dict[str, bytes]:
    with huggingface_hub.utils.disable_progress_bars():
        folder = _fetch(model, list(_SMALL_FILES))
    for name in ("config.json", "tokenizer.json"):
        if not (folder / name).is_file():
            raise ValueError(
                f"--model {model} has no {name}. Save the model and its tokenizer into one folder "
                "with transformers' save_pretrained, and give that."
            )
    paths = sorted(path for path in folder.iterdir() if is_small_file(path.name) and path.is_file())
    return {path.name: path.read_bytes() for path in paths}


def write_small_files(folder: Path, files: dict[str, bytes]) -> None:
    for name in filter(is_small_file, files):
        (folder / name).write_bytes(files[name])


def _shards(folder: Path) -> list[str]:
    return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers would read. An earlier save may have left others beside them."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if (folder / INDEX).is_file():
        return [folder / name for name in _shards(folder)]
    if found := sorted(folder.glob("*.safetensors")):
        return found
    raise ValueError(
        f"{folder} has no {WEIGHTS} and no {INDEX}. Convert the model with transformers' "
        "save_pretrained, or give --from-scratch."
    )


def with_weights(model: str) -> Path:
    folder = _fetch(model, [*_SMALL_FILES, INDEX, WEIGHTS])
    if (folder / WEIGHTS).is_file():
        return folder
    return _fetch(model, _shards(folder) if (folder / INDEX).is_file() else ["*.safetensors"])
