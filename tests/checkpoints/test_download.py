"""Downloads, from a mock hub with the faults of real mirrors."""

import json
import shutil
import signal
import subprocess
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers

from headrace import LLM, SamplingParams
from headrace.backends import fit, load
from headrace.checkpoints.locate import locate, locate_tokenizer
from headrace.checkpoints.text_assets import load_text_assets
from headrace.config import EngineConfig
from headrace.errors import CheckpointError, ConfigError
from headrace.models.load import load_model
from headrace.settings.model_path import locate_model
from headrace.settings.model_text import load_model_text
from tests.support.models.gguf_models import write_gguf
from tests.support.models.tiny_encoders import write_encoder
from tests.support.models.tiny_models import CHAT_TEMPLATE, tiny_model, tiny_tokenizer, write_tiny_model
from tests.support.servers.hub import COMMIT, OTHER_COMMIT, REPO, serve_hub
from tests.support.servers.server import HEADRACE, PATIENCE_SECONDS, REAL_MODEL, wait_until

GIB = 1 << 30
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SMALL = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
GGUF_FILES = [
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m.bf16.gguf",
    "m-f16.gguf",
    "mmproj-f16.gguf",
    "mtp-Q4_K_M.gguf",
    "mtp-Q8_0.gguf",
    "imatrix.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
]
QWEN2_72B = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29696,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 32768,
}
INT4 = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def model_hub(hub, folder):
    hub.add_folder(folder)
    return hub


def stand_ins(names):
    """Files that differ from each other, and are only as valid as a download needs."""

    def content(name):
        if name.endswith(".gguf"):
            return b"GGUF\3" + bytes(19) + name.encode()
        return json.dumps({"name": name, "weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()

    return {name: content(name) for name in names}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def change_config(hub, **changes):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | changes).encode()


def fetch_with_the_library(hub, names):
    for name in names:
        huggingface_hub.hf_hub_download(REPO, name, cache_dir=hub.cache)
    hub.sent.clear()


@pytest.mark.parametrize("weights", [[WEIGHTS], [INDEX, *SHARDS], ["gptq_model-4bit-128g.safetensors"]])
def test_only_the_files_needed_are_downloaded_and_only_once(hub, weights):
    needed = [*SMALL, "additional_chat_templates/tool_use.jinja", *weights]
    others = ["pytorch_model.bin", "modeling.py", "onnx/config.json", "checkpoint-5/adapter_config.json"]
    hub.files = stand_ins([*needed, *others])
    assert locate(REPO) == hub.snapshot
    assert contents(hub.snapshot) == stand_ins(needed) and set(hub.sent) == set(needed)
    hub.requests.clear()
    assert locate(REPO) == locate_tokenizer(REPO) == hub.snapshot
    assert not hub.requests
    hub.status = 503
    assert locate(REPO, revision=COMMIT) == hub.snapshot
    with pytest.raises(CheckpointError, match=r"owner/model is not on this machine .*503"):
        locate(REPO, revision="other")


@pytest.mark.parametrize(
    "faults",
    [
        {"lists": {"main"}},
        {"lists": {"main"}, "serves_commits": False, "commit_of": {WEIGHTS: OTHER_COMMIT}},
        {"lists": {"main"}, "commit_of": {"chat_template.jinja": OTHER_COMMIT, "tokenizer.json": OTHER_COMMIT}},
        {"lists": set()},
        {"lists": set(), "absent_status": 403},
        {"absent_status": 500},
        {"serves_ranges": False},
        {"break_after": 300_000},
    ],
    ids=str,
)
def test_a_faulty_mirror_leaves_a_whole_cache_that_opens_offline(model_hub, folder, faults):
    vars(model_hub).update(faults)
    path = locate(REPO)
    assert contents(path) == contents(folder)
    assert model_hub.weight_bytes_sent == len(model_hub.files[WEIGHTS])
    model_hub.requests.clear()
    assert locate(REPO) == path and not model_hub.requests
    transformers.AutoModelForCausalLM.from_pretrained(REPO, cache_dir=model_hub.cache, local_files_only=True)
    assert not huggingface_hub.scan_cache_dir(model_hub.cache).warnings


def test_shards_come_from_a_mirror_that_lists_nothing(hub):
    hub.files = stand_ins([*SMALL, INDEX, *SHARDS])
    hub.lists = set()
    assert contents(locate(REPO)) == hub.files


def test_a_model_from_a_faulty_mirror_answers(model_hub):
    model_hub.lists = {"main"}
    model_hub.commit_of = {WEIGHTS: OTHER_COMMIT}
    llm = LLM(REPO)
    (output,) = llm.generate("The river", SamplingParams(max_tokens=3, ignore_eos=True))
    llm.shutdown()
    assert len(output.outputs[0].token_ids) == 3


def test_the_token_goes_to_the_hub_and_not_to_its_storage(model_hub):
    with serve_hub() as storage:
        storage.files = model_hub.files
        model_hub.storage_url = storage.url.replace("127.0.0.1", "localhost")
        assert contents(locate(REPO)) == model_hub.files
    assert {headers["authorization"] for _, _, headers in model_hub.requests} == {"Bearer hf_test"}
    assert {headers["authorization"] for _, _, headers in storage.requests} == {None}


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_token_among_the_settings_wins_over_the_variable(model_hub, load_format):
    locate_model(EngineConfig(model=REPO, hf_token="hf_given", load_format=load_format, device="cpu"))
    assert {headers["authorization"] for _, _, headers in model_hub.requests} == {"Bearer hf_given"}


def test_a_file_that_changes_during_the_download_is_not_spliced(model_hub):
    def publish_other_weights(path):
        model_hub.files[WEIGHTS] = model_hub.files[WEIGHTS][::-1]

    with pytest.raises(CheckpointError, match=r"model\.safetensors changed on the hub"):
        locate(REPO, check=publish_other_weights)
    assert contents(locate(REPO)) == model_hub.files


@pytest.mark.parametrize(
    ("stop", "serves_ranges"), [(signal.SIGINT, True), (signal.SIGTERM, True), (signal.SIGTERM, False)]
)
def test_a_signal_stops_a_download_and_the_next_start_resumes_it(model_hub, stop, serves_ranges):
    def kept():
        return sum(path.stat().st_size for path in model_hub.cache.rglob("*.incomplete"))

    model_hub.serves_ranges = serves_ranges
    model_hub.stall_after = 500_000
    with subprocess.Popen([*HEADRACE, "serve", REPO, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            wait_until(lambda: model_hub.weight_bytes_sent and kept() == 500_000)
            server.send_signal(stop)
            said = server.communicate(timeout=PATIENCE_SECONDS)[1]  # the hub never sends the rest
        finally:
            server.kill()
    assert "Traceback" not in said
    model_hub.stall_after = None
    assert contents(locate(REPO)) == model_hub.files
    assert model_hub.weight_bytes_sent == len(model_hub.files[WEIGHTS]) + (0 if serves_ranges else 500_000)


@pytest.mark.parametrize("lists", [{"main", "commits"}, {"main"}, set()], ids=["both", "main", "neither"])
def test_another_program_s_partial_snapshot_is_completed_when_the_hub_answers(model_hub, lists):
    fetch_with_the_library(model_hub, ["config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS])
    model_hub.status = 503
    assert load_text_assets(locate(REPO)).chat_templates == {}
    model_hub.status = None
    model_hub.lists = lists
    assert load_text_assets(locate(REPO)).chat_templates == {"default": CHAT_TEMPLATE}
    assert not model_hub.weight_bytes_sent


def test_completing_a_snapshot_does_not_update_it(model_hub, folder):
    fetch_with_the_library(model_hub, ["config.json", "tokenizer.json", WEIGHTS])
    model_hub.older = {COMMIT: dict(model_hub.files)}
    model_hub.commit = OTHER_COMMIT
    model_hub.files |= {WEIGHTS: b"newer", "chat_template.jinja": b"newer"}
    assert contents(locate(REPO)) == contents(folder)


def test_files_that_the_library_left_under_two_commits_are_not_fetched_again(model_hub):
    model_hub.commit_of = {WEIGHTS: OTHER_COMMIT}
    fetch_with_the_library(model_hub, model_hub.files)
    assert contents(locate(REPO)) == model_hub.files and not model_hub.sent


def test_a_finished_download_opens_offline_after_another_program_starts_a_newer_one(model_hub):
    path = locate(REPO)
    model_hub.commit = OTHER_COMMIT
    fetch_with_the_library(model_hub, ["config.json", "tokenizer.json", WEIGHTS])
    model_hub.status = 503
    assert locate(REPO) == path


@pytest.mark.parametrize("name", ["chat_template.jinja", SHARDS[1]])
def test_a_file_that_has_gone_from_the_cache_is_missed(hub, name):
    hub.files = stand_ins([*SMALL, INDEX, *SHARDS])
    (locate(REPO) / name).unlink()
    hub.status = 503
    with pytest.raises(CheckpointError, match=f"lacks {name} in the cache"):
        locate(REPO)
    hub.status = None
    assert contents(locate(REPO)) == hub.files


def test_download_dir_replaces_the_cache(model_hub, tmp_path):
    assert locate(REPO, download_dir=str(tmp_path / "elsewhere")).is_relative_to(tmp_path / "elsewhere")
    assert not model_hub.cache.exists()


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("owner/model:q4_k_m", GGUF_FILES[:1]),
        ("owner/model:latest", GGUF_FILES[:1]),
        ("owner/model", GGUF_FILES[:1]),
        ("owner/model:UD-Q4_K_M", GGUF_FILES[1:2]),
        ("owner/model:F16", ["m-f16.gguf"]),
        ("owner/model:m.bf16.gguf", ["m.bf16.gguf"]),
        ("hf.co/owner/model:Q8_0", GGUF_FILES[-2:]),
    ],
)
def test_a_tag_picks_one_gguf_model(hub, name, files):
    hub.files = stand_ins(GGUF_FILES)
    assert locate(name) == hub.snapshot / files[0]
    assert contents(hub.snapshot) == stand_ins(files)
    hub.requests.clear()
    assert locate(name) == hub.snapshot / files[0] and not hub.requests


def test_a_draft_model_is_not_taken_for_the_model(hub):
    hub.files = stand_ins(["eagle3-m-Q8_0.gguf", "m-MXFP4.gguf", "m-Q2_K.gguf"])
    assert locate(REPO).name == "m-MXFP4.gguf"


def test_a_quantiser_s_settings_and_a_processor_s_template_are_downloaded(hub):
    hub.files = stand_ins([*SMALL, WEIGHTS, "hf_quant_config.json", "chat_template.json"])
    assert contents(locate(REPO)) == hub.files


def test_a_repository_of_one_gguf_model_needs_no_tag(hub):
    hub.files = stand_ins(["config.json", "imatrix.gguf", "model.gguf"])
    assert locate(REPO) == hub.snapshot / "model.gguf"


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        (REPO, ["a-Q2_K.gguf", "a-Q3_K.gguf"], "has a-Q2_K.gguf, .*name one by its type"),
        ("owner/model:Q2_K", GGUF_FILES, "has m-f16.gguf, .*name one by its type"),
        ("owner/model:Q2_K", SMALL, "has no GGUF files"),
        (REPO, [*SMALL, "pytorch_model.bin"], "owner/model has no safetensors weights"),
        (REPO, ["config.json", WEIGHTS], "has no tokenizer.json"),
        (REPO, [*SMALL, WEIGHTS, "adapter_config.json"], r"adapter_config\.json belongs to a LoRA adapter"),
        (REPO, ["adapter_config.json", "adapter_model.safetensors"], "belongs to a LoRA adapter"),
        (REPO, [*SMALL, WEIGHTS, INDEX, *SHARDS], f"has both {WEIGHTS} and {INDEX}"),
        (REPO, [*SMALL, INDEX, SHARDS[0]], f"does not have {SHARDS[1]}"),
        (
            "owner/other",
            SMALL,
            "owner/other is not on this machine .*no such repository; for a private one, set HF_TOKEN",
        ),
    ],
)
def test_a_repository_that_cannot_be_served_is_refused_before_downloading(hub, name, files, message):
    hub.files = stand_ins(files)
    with pytest.raises(CheckpointError, match=message):
        locate(name)
    assert not hub.weight_bytes_sent


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"model_type": "mamba"}, {}, "^owner/model/config.json: architecture 'mamba' is not supported"),
        ({"architectures": ["LlamaForTokenClassification"]}, {}, "'LlamaForTokenClassification'"),
        ({"hidden_act": "mish"}, {}, "'mish'"),
        ({"rope_scaling": {"type": "unheard-of"}}, {}, "'unheard-of'"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "'hqq' is not supported"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, {}, "bits"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, {}, "'mlx' is not supported"),
        ({}, {"max_model_len": 4096}, "only 2048 positions"),
        ({}, {"backend": "torch", "device": "cpu", "tensor_parallel_size": 3}, "can be split only over 1, 2, 4"),
        ({}, {"tokenizer": "./nowhere"}, "is not a file"),
        (QWEN2_72B, {}, r"needs 68\.\d GiB of memory, but 48\.0 GiB is free"),
        (QWEN2_72B, {"quantization": "none"}, r"needs 136\.\d GiB"),
        (QWEN2_72B | INT4, {"kv_cache_memory_bytes": 20 * GIB}, r"kv_cache_memory_bytes is 20\.0 GiB"),
    ],
)
def test_a_model_that_cannot_run_is_refused_from_its_settings(model_hub, monkeypatch, changes, settings, message):
    monkeypatch.setattr(fit, "free_memory", lambda: 48 * GIB)
    change_config(model_hub, **changes)
    with pytest.raises((CheckpointError, ConfigError), match=message):
        locate_model(EngineConfig(model=REPO, **{"device": "cpu"} | settings))
    assert not model_hub.weight_bytes_sent


def test_the_engine_s_door_refuses_before_the_weights(model_hub):
    change_config(model_hub, model_type="mamba")
    with pytest.raises(CheckpointError, match="'mamba' is not supported"):
        LLM(REPO)
    assert not model_hub.weight_bytes_sent


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 4, "gpu_memory_utilization": 0.6, "max_model_len": 10000}, None),
        ({"tensor_parallel_size": 2}, None),
        ({"tensor_parallel_size": 2, "gpu_memory_utilization": 0.6}, r"at least 19\.0 GiB on each GPU"),
        ({}, r"at least 38\.0 GiB on each GPU"),
        ({"tensor_parallel_size": 8}, "the number of visible GPUs is 4"),
    ],
)
def test_on_gpus_a_model_must_fit_its_share_of_each_and_not_the_host(model_hub, monkeypatch, settings, message):
    monkeypatch.setattr(fit, "free_memory", lambda: GIB)
    monkeypatch.setattr(fit, "gpu_bytes", lambda number: int(23.5 * GIB))
    for module in (fit, load):
        monkeypatch.setattr(module, "visible_gpus", lambda: 4)
    change_config(model_hub, **QWEN2_72B, **INT4)
    config = EngineConfig(model=REPO, **settings)
    if message is None:
        assert locate_model(config) == model_hub.snapshot
    else:
        with pytest.raises(ConfigError, match=message):
            locate_model(config)
    assert bool(model_hub.weight_bytes_sent) == (message is None)


def test_weights_that_the_disk_cannot_hold_are_not_begun(model_hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=GIB, free=1_000_000))
    with pytest.raises(CheckpointError, match=r"needs 2 MB more in .* which has 1 MB free"):
        locate(REPO)
    assert not model_hub.weight_bytes_sent


@pytest.mark.parametrize(
    ("kind", "metadata", "free", "message"),
    [
        ("F32", {"general.architecture": "mamba"}, GIB, "^owner/model/m.gguf: architecture 'mamba'"),
        ("F32", {"llama.expert_count": 8}, GIB, "ffn_gate_inp.weight is missing"),
        ("F32", {"tokenizer.ggml.pre": "unheard-of"}, GIB, "'unheard-of' is not supported"),
        ("TQ2_0", {}, GIB, "is of type TQ2_0"),
        ("F32", {}, 0, "of memory, but 0 MiB is free"),
    ],
)
def test_a_gguf_model_is_refused_from_its_header(hub, tmp_path, monkeypatch, kind, metadata, free, message):
    monkeypatch.setattr(fit, "free_memory", lambda: free)
    long_header = {"general.description": "x" * 200_000}
    path = write_gguf(
        tmp_path / "m.gguf", tiny_model(hidden_size=256, head_dim=64), kind, metadata=metadata | long_header
    )
    hub.files = {"m.gguf": path.read_bytes() + bytes(5_000_000)}
    with pytest.raises((CheckpointError, ConfigError), match=message):
        locate_model(EngineConfig(model=REPO, device="cpu"))
    assert hub.weight_bytes_sent < 2 * 220_000


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_split_gguf_model_passes_the_check_and_opens(hub, tmp_path, serves_ranges):
    (tmp_path / "parts").mkdir()
    write_gguf(tmp_path / "parts/m-Q8_0.gguf", tiny_model(), "Q8_0", split_max_tensors=8)
    hub.add_folder(tmp_path / "parts")
    hub.serves_ranges = serves_ranges
    assert len(load_model(locate_model(EngineConfig(model=REPO, device="cpu"))).blocks) == 4


@pytest.mark.parametrize("kind", ["model", "tokenizer alone", "gguf"])
def test_another_repository_s_tokenizer_comes_without_its_weights(hub, folder, tmp_path, kind):
    other = tmp_path / "other"
    other.mkdir()
    if kind == "gguf":
        write_gguf(other / "m.gguf", tiny_model(), metadata={"tokenizer.ggml.add_bos_token": True})
    elif kind == "model":
        write_tiny_model(other, add_bos=True)
    else:
        tiny_tokenizer(add_bos=True).save_pretrained(other)
    hub.add_folder(other)
    config = EngineConfig(model=str(folder), tokenizer=REPO)
    assert load_model_text(folder, config, None).tokenizer.encode("").ids == [1]
    assert hub.weight_bytes_sent <= (1 << 16 if kind == "gguf" else 0)
    hub.requests.clear()
    load_model_text(folder, config, None)
    assert not hub.requests


def test_random_weights_need_no_download_of_real_ones(model_hub):
    path = locate_model(EngineConfig(model=REPO, load_format="dummy"))
    assert len(load_model(path, "dummy").blocks) == 4
    assert not model_hub.weight_bytes_sent


@pytest.mark.full
def test_a_real_model_downloads_and_then_opens_from_the_cache(tmp_path, monkeypatch):
    folder = locate_model(EngineConfig(model=REAL_MODEL, download_dir=str(tmp_path)))
    assert len(load_model(folder).blocks) == 60
    assert load_text_assets(folder).eos_token_ids == {2}
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", None)
    assert locate(REAL_MODEL, download_dir=str(tmp_path)) == folder


def test_an_embedders_modules_and_word_list_come_with_it(hub, tmp_path):
    write_encoder(tmp_path / "model")
    (tmp_path / "model/tokenizer.json").rename(tmp_path / "model/vocab.txt")
    hub.add_folder(tmp_path / "model")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    wanted = ["1_Pooling/config.json", "2_Dense/config.json", f"2_Dense/{WEIGHTS}", "sentence_bert_config.json"]
    wanted += ["config_sentence_transformers.json"]
    hub.files |= stand_ins([*wanted, "onnx/config.json"]) | {"modules.json": json.dumps(modules).encode()}
    snapshot = locate(REPO)
    assert all((snapshot / name).is_file() for name in [*wanted, "vocab.txt"])
    assert not (snapshot / "onnx").exists()
