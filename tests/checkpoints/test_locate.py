import json
from fnmatch import fnmatch

import huggingface_hub
import pytest

from headrace.checkpoints.locate import locate
from headrace.checkpoints.text_assets import load_text_assets
from headrace.errors import CheckpointError
from headrace.models.load import load_model

COMMIT = "c" * 40
DIGEST = "d" * 64
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SMALL = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
GGUF_FILES = [
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m.bf16.gguf",
    "m-f16.gguf",
    "mmproj-f16.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
]


class FakeHub:
    """Serves one repository, `owner/model`, into a cache of the real layout."""

    def __init__(self, cache):
        self.root = cache / "models--owner--model"
        self.snapshot = self.root / "snapshots" / COMMIT
        self.files, self.downloaded, self.online = [], [], True

    def list_repo_files(self, repo, revision):
        if not self.online:
            raise ConnectionError("no route\nto the hub")
        return self.files

    def snapshot_download(self, repo, revision, cache_dir, allow_patterns):
        assert cache_dir == self.root.parent
        write(self.root / "refs" / (revision or "main"), COMMIT)
        for name in self.files:
            if any(fnmatch(name, pattern) for pattern in allow_patterns) and not (self.snapshot / name).exists():
                write(self.snapshot / name, json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}))
                self.downloaded.append(name)
        return str(self.snapshot)


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path / "hub")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    return hub


def pull(store, manifest, digest=f"sha256:{DIGEST}", kinds=("model",)):
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest, "size": 1} for kind in kinds]
    write(store / "manifests" / manifest, json.dumps({"schemaVersion": 2, "layers": layers}))
    return write(store / "blobs" / f"sha256-{DIGEST}")


def test_a_folder_is_its_safetensors_or_else_its_one_gguf_model(tmp_path):
    first, second = write(tmp_path / "m-00001-of-00002.gguf"), write(tmp_path / "m-00002-of-00002.gguf")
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


@pytest.mark.parametrize("weights", [["model.safetensors"], ["model.safetensors.index.json", *SHARDS]])
def test_only_the_files_needed_are_downloaded_and_only_once(hub, weights):
    hub.files = [*SMALL, *weights, "consolidated.safetensors", "pytorch_model.bin", "modeling.py", "onnx/config.json"]
    assert locate("owner/model") == hub.snapshot
    assert hub.downloaded == SMALL + weights
    hub.online = False
    assert locate("owner/model") == locate("owner/model", revision=COMMIT) == hub.snapshot
    with pytest.raises(CheckpointError, match=r"owner/model is not on this machine .*: no route to the hub"):
        locate("owner/model", revision="other")


def test_an_interrupted_download_is_completed(hub):
    hub.files = [*SMALL, "model.safetensors.index.json", *SHARDS]
    (locate("owner/model") / SHARDS[1]).unlink()
    assert (locate("owner/model") / SHARDS[1]).exists()


def test_download_dir_replaces_the_cache(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "elsewhere"))
    hub.files = [*SMALL, "model.safetensors"]
    assert locate("owner/model", download_dir=str(tmp_path / "hub")) == hub.snapshot


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("owner/model:q4_k_m", GGUF_FILES[:1]),
        ("owner/model:UD-Q4_K_M", GGUF_FILES[1:2]),
        ("owner/model:F16", ["m-f16.gguf"]),
        ("hf.co/owner/model:Q8_0", GGUF_FILES[-2:]),
    ],
)
def test_a_tag_picks_one_gguf_model(hub, name, files):
    hub.files = GGUF_FILES
    assert locate(name) == hub.snapshot / files[0]
    assert hub.downloaded == files
    hub.online = False
    assert locate(name) == hub.snapshot / files[0]


def test_a_repository_of_one_gguf_model_needs_no_tag(hub):
    hub.files = ["config.json", "m-Q4_K_M.gguf"]
    assert locate("owner/model") == hub.snapshot / "m-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("owner/model", GGUF_FILES, "has m-f16.gguf, .*name one by its type"),
        ("owner/model:Q2_K", GGUF_FILES, "has m-f16.gguf, .*name one by its type"),
        ("owner/model:Q2_K", SMALL, "has no GGUF files"),
        ("owner/model", [*SMALL, "pytorch_model.bin"], "has no safetensors weights"),
        ("owner/model", ["config.json", "model.safetensors"], "has no tokenizer.json"),
    ],
)
def test_a_repository_that_cannot_be_served_is_refused_before_downloading(hub, name, files, message):
    hub.files = files
    with pytest.raises(CheckpointError, match=message):
        locate(name)
    assert not hub.downloaded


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
        ({"kinds": ["model", "adapter"]}, "LoRA adapter"),
    ],
)
def test_an_ollama_model_that_is_not_one_gguf_file_is_refused(hub, tmp_path, manifest, message):
    pull(tmp_path / "ollama", "registry.example/library/m/latest", **manifest)
    with pytest.raises(CheckpointError, match=message):
        locate("m")


@pytest.mark.full
def test_a_real_model_downloads_and_then_opens_from_the_cache(tmp_path, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = locate(name, download_dir=str(tmp_path))
    assert len(load_model(folder).blocks) == 60
    assert load_text_assets(folder).eos_token_ids == {2}
    monkeypatch.setattr(huggingface_hub, "list_repo_files", None)
    assert locate(name, download_dir=str(tmp_path)) == folder
