"""Which files make up a checkpoint."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from headrace.checkpoints.files import read_json, validate
from headrace.errors import CheckpointError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
TEKKEN = "tekken.json"  # all that some of Mistral's models have for a tokenizer
WORD_LIST = "vocab.txt"  # all that some BERT models have for a tokenizer
TOKENIZER_FILES = (TOKENIZER, WORD_LIST, TEKKEN)  # the first that is there is used
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")  # if not in config.json
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PICKLED_ADAPTER = "adapter_model.bin"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_ADAPTER)

_GGUF_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
# Image projectors, importance matrices and draft models lie beside models, in the same format.
_GGUF_COMPANION = re.compile(
    r".*mmproj.*|(.*[-._])?imatrix\.gguf|imatrix[-._].*|(mtp|eagle3|dflash|dspark)-.*", re.IGNORECASE
)
# What `:latest` means, best first. Ollama and llama.cpp take the first too.
_DEFAULT_TYPES = (
    *("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16"),
    *("MXFP4", "MXFP4_MOE", "NVFP4", "IQ4_XS", "IQ4_NL"),
)


def has_safetensors(names: Iterable[str]) -> bool:
    """Whether there are any among a folder's files, leaving out those of its subfolders."""
    return any(name.endswith(".safetensors") and "/" not in name for name in names)


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the folder's model needs, whether or not they are there."""
    names = [path.name for path in folder.glob("*") if path.exists()]
    return [folder / name for name in choose_weights(folder, names)]


def choose_weights(folder: Path, names: Collection[str]) -> list[str]:
    """As `weight_files`, for a folder that has the files `names`. Only the index must be on this machine."""
    refuse_adapter(folder, names)
    index = folder / WEIGHTS_INDEX
    indexed = indexed_files(index) if WEIGHTS_INDEX in names else []
    found = sorted(name for name in names if fnmatchcase(name, "[!.]*.safetensors") and "/" not in name)
    if WEIGHTS in names and WEIGHTS not in indexed:
        # Saving shards leaves an earlier single file in place, and saving a single file may leave an earlier index.
        shards = [name for name in found if name in indexed or fnmatchcase(name, "model-*-of-*")]
        if shards:
            rival = f"{WEIGHTS_INDEX} with its shards" if indexed else "shards"
            raise CheckpointError(
                f"{folder} has both {WEIGHTS} and {rival}, such as {shards[0]}; remove whichever is out of date"
            )
        return [WEIGHTS]
    if indexed:
        return indexed
    if len(found) > 1 or any("-of-" in name for name in found):
        raise CheckpointError(f"{index} is missing")
    if found:  # AutoGPTQ names its one file after its settings
        return found
    if any(name.endswith((".bin", ".pt", ".pth")) for name in names):
        raise CheckpointError(f"{folder} has only pickled weights, which can run code; convert them to safetensors")
    raise CheckpointError(f"{folder / WEIGHTS} is missing")


def indexed_files(index: Path) -> list[str]:
    names = set(validate(read_json(index).get("weight_map"), dict[str, str], index).values())
    if any(Path(name).name != name for name in names):
        raise CheckpointError(f"{index} names a file outside its folder")
    return sorted(names)


def refuse_adapter(folder: Path, names: Collection[str]) -> None:
    for name in ADAPTER_FILES:
        if name in names:
            raise adapter_error(str(folder / name))


def adapter_error(what: str) -> CheckpointError:
    return CheckpointError(f"{what} belongs to a LoRA adapter, which is no model: serve it with --lora-modules")


def gguf_parts(path: Path) -> list[Path]:
    """Every part of the GGUF model that `path` belongs to, in order, whether or not they are there."""
    match = _GGUF_PART.fullmatch(path.name)
    if match is None or int(match["count"]) == 0:
        return [path]
    count = int(match["count"])
    return [path.with_name(f"{match['stem']}-{part:05}-of-{count:05}.gguf") for part in range(1, count + 1)]


def gguf_models(names: Iterable[str]) -> list[Path]:
    """The first part of each GGUF model among the files `names`, shortest name first."""
    paths = [Path(name) for name in names if name.endswith(".gguf")]
    models = {gguf_parts(path)[0] for path in paths if not _GGUF_COMPANION.fullmatch(path.name)}
    return sorted(models, key=lambda path: (len(path.name), str(path)))


def choose_gguf(models: list[Path], tag: str) -> Path | None:
    """The model whose type or file name is `tag`. No tag, or `latest`, means the only model or the default type."""
    if tag.lower() not in ("", "latest"):
        return _of_type(models, tag)
    if len(models) == 1:
        return models[0]
    for default in _DEFAULT_TYPES:
        model = _of_type(models, default)
        if model:
            return model
    return None


def _of_type(models: list[Path], tag: str) -> Path | None:
    """The shortest name wins, so that `Q4_K_M` means `model-Q4_K_M` rather than `model-UD-Q4_K_M`."""
    kind = re.escape(tag.removesuffix(".gguf"))
    tagged = re.compile(rf"(.*[-._/])?{kind}(-\d{{5}}-of-\d{{5}})?\.gguf", re.IGNORECASE)
    return next((model for model in models if tagged.fullmatch(str(model))), None)
