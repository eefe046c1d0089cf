"""Which files make up a checkpoint."""

import re
from pathlib import Path

from headrace.checkpoints.files import read_json, validate
from headrace.errors import CheckpointError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

_GGUF_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the folder's model needs, whether or not they are there."""
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    index = folder / WEIGHTS_INDEX
    if index.exists():
        names = set(validate(read_json(index).get("weight_map"), dict[str, str], index).values())
        if any(Path(name).name != name for name in names):
            raise CheckpointError(f"{index} names a file outside its folder")
        return [folder / name for name in sorted(names)]
    found = sorted(folder.glob("*.safetensors"))
    if any("-of-" in path.name for path in found) or len(found) > 1:
        raise CheckpointError(f"{index} is missing")
    if found:  # AutoGPTQ names its one file after its settings
        return found
    if any(folder.glob("*.bin")) or any(folder.glob("*.pt*")):
        raise CheckpointError(f"{folder} has only pickled weights, which can run code; convert them to safetensors")
    raise CheckpointError(f"{folder / WEIGHTS} is missing")


def gguf_parts(path: Path) -> list[Path]:
    """Every part of the GGUF model that `path` belongs to, in order, whether or not they are there."""
    match = _GGUF_PART.fullmatch(path.name)
    if match is None or int(match["count"]) == 0:
        return [path]
    stem, count = match["stem"], int(match["count"])
    return [path.with_name(f"{stem}-{part:05}-of-{count:05}.gguf") for part in range(1, count + 1)]


def gguf_models(names: list[str], tag: str = "") -> list[Path]:
    """The first part of each GGUF model among the files `names`, keeping those whose type is `tag` if it is given."""
    models = {gguf_parts(Path(name))[0] for name in names if name.endswith(".gguf") and "mmproj" not in name}
    tagged = re.compile(rf"(.*[-._/])?{re.escape(tag)}(-\d{{5}}-of-\d{{5}})?\.gguf", re.IGNORECASE)
    # The shortest name comes first, so that `Q4_K_M` means `model-Q4_K_M` rather than `model-UD-Q4_K_M`.
    return sorted((model for model in models if not tag or tagged.fullmatch(str(model))), key=_length_then_name)


def _length_then_name(path: Path) -> tuple[int, str]:
    return len(path.name), str(path)
