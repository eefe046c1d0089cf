"""`headrace pull` and `headrace list`, with a mock of the hub and one of Ollama's registry."""

import json
import random
import shutil

import pytest

from headrace.checkpoints import ollama, ollama_pull
from headrace.checkpoints.locate import locate
from headrace.cli.main import main
from headrace.errors import CheckpointError, HeadraceError, InvalidRequestError
from headrace.settings.pull import Pull
from headrace.settings.stored_models import stored_models
from tests.support.servers.hub import OTHER_COMMIT, REPO
from tests.support.servers.ollama_registry import serve_registry

WEIGHTS = random.Random(0).randbytes(600_000)
LLAMA = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 64,
}


@pytest.fixture(autouse=True)
def registry(hub, monkeypatch):
    """It also stands in for Ollama's own."""
    hub.files = {"config.json": json.dumps(LLAMA).encode(), "tokenizer.json": b"{}", "model.safetensors": WEIGHTS}
    with serve_registry() as registry:
        monkeypatch.setattr(ollama, "DEFAULT_HOST", registry.host)
        monkeypatch.setattr(ollama_pull, "RETRY_PAUSES", (0,))
        registry.publish("m", model=WEIGHTS, system="Be brief.")
        yield registry


def pull(name, report=lambda *progress: None):
    Pull(name, insecure=True).run(report)


def stored(folder=None):
    return [model.name for model in stored_models(folder, None)]


def test_what_is_pulled_from_either_is_listed_and_found(capsys):
    assert main(["pull", "m", REPO, "--insecure"]) == 0
    assert main(["list"]) == 0
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert rows == ["Pulled", "Pulled", "NAME", "m:latest", REPO]
    assert locate("m").read_bytes() == (locate(REPO) / "model.safetensors").read_bytes() == WEIGHTS


@pytest.mark.parametrize("name", ["m", REPO])
def test_a_stopped_pull_is_not_listed_and_goes_on_where_it_was(name, hub, registry):
    def stop_halfway(digest, completed, total):
        if total // 3 < completed < total:
            raise HeadraceError("stopped")

    hub.break_after = registry.break_after = 100_000
    with pytest.raises(HeadraceError, match="stopped"):
        pull(name, stop_halfway)
    assert stored() == []
    reports = []
    pull(name, lambda digest, completed, total: total == len(WEIGHTS) and reports.append(completed))
    assert reports == sorted(reports)
    assert (reports[0] > len(WEIGHTS) // 3, reports[-1]) == (True, len(WEIGHTS))
    assert registry.sent_bytes + hub.weight_bytes_sent < len(WEIGHTS) + 101_000
    assert len(stored()) == 1


def test_a_registry_without_ranges_sends_the_layer_again(registry):
    registry.serves_ranges = False
    registry.break_after = 100_000
    with pytest.raises(CheckpointError, match="ended after 100,000 of 600,000 bytes"):
        pull("m")
    registry.break_after = None
    pull("m")
    assert locate("m").read_bytes() == WEIGHTS


@pytest.mark.parametrize("name", ["m", REPO])
def test_bytes_that_miss_their_digest_are_dropped(name, hub, registry):
    good = dict(registry.blobs)
    hub.corrupts = True
    registry.blobs = {digest: content[::-1] for digest, content in good.items()}
    with pytest.raises(CheckpointError, match="does not match its digest"):
        pull(name)
    assert stored() == []
    hub.corrupts = False
    registry.blobs = good
    pull(name)
    assert len(stored()) == 1


def test_a_newer_version_replaces_the_name_and_deletes_nothing(hub, registry, tmp_path):
    def files():
        return {path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"}

    pull("m")
    pull(REPO)
    before = files()
    registry.publish("m", model=b"newer")
    hub.commit = OTHER_COMMIT
    hub.files["model.safetensors"] = b"newer"
    pull("m")
    pull(f"hf.co/{REPO}:latest")
    assert locate("m").read_bytes() == (locate(REPO) / "model.safetensors").read_bytes() == b"newer"
    assert before < files()


def test_another_programs_copy_is_served_as_it_is_though_the_hub_has_newer_weights(hub):
    pull(REPO)
    shutil.rmtree(hub.snapshot.parents[1] / ".headrace")
    hub.commit = OTHER_COMMIT
    hub.files["model.safetensors"] = b"newer"
    (model,) = stored_models(None, None)
    assert locate(model.source, model.revision) == hub.snapshot
    assert hub.weight_bytes_sent == len(WEIGHTS)


def test_a_gated_model_names_its_licence_page_and_the_token(hub):
    hub.is_gated = True
    for attempt in (pull, locate):
        with pytest.raises(CheckpointError, match=f"accept its licence at {hub.url}/{REPO}, and set HF_TOKEN"):
            attempt(REPO)


def test_an_owners_model_that_the_hub_lacks_is_looked_for_in_the_registry(registry):
    registry.manifests["someone/m:latest"] = registry.manifests["library/m:latest"]
    pull("someone/m")
    assert stored() == ["someone/m:latest"]
    with pytest.raises(CheckpointError, match=r"hub has no such repository.*has no model nobody/m"):
        pull("nobody/m")


@pytest.mark.parametrize(
    "name", ["", "/models/m", "../m", "a/../b", "./m.gguf", "~/m", "a/b/c/d", "m:..", "m\n", "m?x"]
)
def test_a_path_is_no_name(name):
    with pytest.raises(InvalidRequestError, match="is not a model's name"):
        Pull(name).check()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layers": None}, "has no GGUF weights"),
        ({"config": {"digest": "sha256:../../elsewhere", "size": 1}}, "no valid manifest"),
        ({"config": {"digest": f"sha256:{'0' * 64}", "size": 1 << 60}}, "MB free"),
    ],
)
def test_a_manifest_that_cannot_be_honoured_is_not_stored(registry, change, words):
    registry.manifests["library/m:latest"] |= change
    with pytest.raises(CheckpointError, match=words):
        pull("m")
    assert stored() == []


def test_only_whole_models_of_a_known_kind_are_listed_from_the_hubs_cache(hub):
    def add(repo, config, *files):
        folder = hub.cache / f"models--owner--{repo}"
        snapshot = folder / "snapshots" / "abc"
        snapshot.mkdir(parents=True)
        (folder / "refs").mkdir()
        (folder / "refs/main").write_text("abc")
        (snapshot / "config.json").write_text(json.dumps(config))
        for file in files:
            (snapshot / file).touch()

    add("whole", LLAMA, "tokenizer.json", "model.safetensors")
    add("no-weights", LLAMA, "tokenizer.json")
    add("speech", {"model_type": "whisper"}, "tokenizer.json", "model.safetensors")
    add("gguf", {}, "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mmproj-F16.gguf", "m-Q8_0-00001-of-00002.gguf")
    assert stored() == ["owner/gguf:Q4_K_M", "owner/gguf:UD-Q4_K_M", "owner/whole"]


def test_a_folder_of_models_names_each_for_its_file_or_folder(tmp_path):
    files = ["a.gguf", "b/config.json", "owner/c/c-Q4_0.gguf", "owner/c/c-Q8_0.gguf", "notes/a.txt", ".hidden/a.gguf"]
    for file in files:
        (tmp_path / "models" / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "models" / file).touch()
    (tmp_path / "models/loop").symlink_to("loop")
    assert stored(tmp_path / "models") == ["a", "b", "owner/c:Q4_0", "owner/c:Q8_0"]
