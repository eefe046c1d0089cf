import json

import pytest

from headrace.checkpoints.locate import locate
from headrace.errors import CheckpointError

DIGEST = "d" * 64


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def pull(store, manifest, digest=f"sha256:{DIGEST}", kinds=("model",)):
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest, "size": 1} for kind in kinds]
    write(store / "manifests" / manifest, json.dumps({"schemaVersion": 2, "layers": layers}))
    return write(store / "blobs" / f"sha256-{DIGEST}")


def test_a_folder_is_its_safetensors_or_else_its_one_gguf_model(tmp_path):
    first, second = write(tmp_path / "m-00001-of-00002.gguf"), write(tmp_path / "m-00002-of-00002.gguf")
    for companion in ("imatrix.gguf", "m.imatrix.gguf", "mtp-m.gguf", "mmproj-m.gguf", "._m.gguf"):
        write(tmp_path / companion)
    assert locate(str(tmp_path)) == locate(str(second)) == first
    write(tmp_path / "other.gguf")
    with pytest.raises(CheckpointError, match=r"several models; name one: other\.gguf, m-00001"):
        locate(str(tmp_path))
    weights = write(tmp_path / "model.safetensors")
    assert locate(str(tmp_path)) == tmp_path
    with pytest.raises(CheckpointError, match="name its folder"):
        locate(str(weights))


@pytest.mark.parametrize(
    "name", ["", "./nowhere", "/no/such/folder", "models/m.gguf", "qwen2:7b", "x" * 300, "~nobody9/m"]
)
def test_a_name_that_cannot_be_on_the_hub_is_not_looked_for_there(hub, name):
    with pytest.raises(CheckpointError, match="is not a file, a folder"):
        locate(name)
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "manifest"),
    [
        ("qwen2", "registry.example/library/qwen2/latest"),
        ("Qwen2:7b-Q4_0", "registry.example/library/qwen2/7b-q4_0"),
        ("owner/model:small", "registry.example/owner/model/small"),
        ("hf.co/owner/model:Q4_K_M", "hf.co/owner/model/Q4_K_M"),
    ],
)
def test_a_model_that_ollama_pulled_is_found_by_its_name(hub, tmp_path, name, manifest):
    pull(tmp_path / "ollama", "registry.example/another/qwen2/latest", digest=f"sha256:{'e' * 64}")
    blob = pull(tmp_path / "ollama", manifest)
    assert locate(name) == blob


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"digest": "sha256:../../outside"}, "names no GGUF file"),
        ({"kinds": ["tensor"]}, "names no GGUF file"),
        ({"kinds": ["model", "adapter", "adapter"]}, "several LoRA adapters"),
    ],
)
def test_an_ollama_model_that_is_not_one_gguf_file_is_refused(hub, tmp_path, manifest, message):
    pull(tmp_path / "ollama", "registry.example/library/m/latest", **manifest)
    with pytest.raises(CheckpointError, match=message):
        locate("m")
