"""Each family of encoders, and decoders that pool, against transformers: on both back ends, and from GGUF."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from headrace.backends.load import load_backend
from headrace.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.engine.messages import Pool
from headrace.errors import CheckpointError, ConfigError
from headrace.models.load import load_configured, load_model, outline_model
from tests.support.backends.ledger import run_to_end
from tests.support.models import llama_cpp
from tests.support.models.tiny_encoders import ENCODERS, write_encoder
from tests.support.models.tiny_models import DEFAULTS, randomized, tiny_model, tiny_tokenizer, write_tiny_model

INPUTS = [np.random.default_rng(length).integers(5, 80, length).tolist() for length in (1, 7, 150, 33)]
BACKENDS = {"cpu": {"quantization": "none"}, "torch": {"device": "cpu", "dtype": "float32"}}
LABELS = ["bad", "fair", "good"]


def pooled(path, backend="cpu", second_segments=(), **settings):
    """The engine's vectors of INPUTS, and what the checkpoint says of them."""
    settings |= BACKENDS[backend] | {"kv_cache_memory_bytes": 1 << 24, "max_num_batched_tokens": 64}
    config = EngineConfig(model=str(path), backend=backend, threads=1, **settings)
    loaded = load_backend(config, str(path), 1 << 30, lambda *_: None)
    assert not loaded.info.generates
    pooling = loaded.info.pooler.pooling
    (update,) = run_to_end(Engine(config, loaded), Pool(0, INPUTS, pooling.methods, list(second_segments)))[0, 0]
    return np.frombuffer(update.vectors, np.float32).reshape(len(INPUTS), -1), pooling


def assert_close(actual, expected):
    expected = np.array(expected)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected)


def states(model, ids):
    return model(torch.tensor([ids])).last_hidden_state[0].numpy()


def logits(model, ids, **more):
    return model(torch.tensor([ids]), **more).logits[0].numpy()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_embeds(tmp_path, family, backend):
    model = write_encoder(tmp_path, family)
    vectors, pooling = pooled(tmp_path, backend)
    assert_close(vectors, [states(model, ids).mean(axis=0) for ids in INPUTS])
    assert pooling.normalizes and not pooling.labels


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_classifies_pairs(tmp_path, family, backend):
    model = write_encoder(tmp_path, family, LABELS)
    seconds = [len(ids) // 2 for ids in INPUTS]
    expected = []
    for ids, second in zip(INPUTS, seconds, strict=True):
        types = {"token_type_ids": (torch.arange(len(ids)) >= second).long()[None]}
        expected.append(logits(model, ids, **(types if family in ("bert", "nomic_bert") else {})))
    vectors, pooling = pooled(tmp_path, backend, seconds)
    assert_close(vectors, expected)
    assert (pooling.labels, pooling.squash) == (tuple(LABELS), "softmax")
    assert outline_model(tmp_path).pooler.pooling == pooling


def test_a_checkpoint_from_pre_training_with_tensorflows_names_embeds(tmp_path):
    settings = write_encoder(tmp_path).config
    model = randomized(transformers.BertForPreTraining(settings))
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    renamed = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): name for name in tensors}
    save_file({new: tensors[old] for new, old in renamed.items()}, tmp_path / "model.safetensors")
    vectors, _ = pooled(tmp_path, pooler_config={"pooling_type": "CLS"})
    assert_close(vectors, [states(model.bert, ids)[0] for ids in INPUTS])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("method", "pool"), [("LAST", lambda rows: rows[-1]), ("MEAN", lambda rows: rows.mean(0))])
def test_a_decoder_saved_without_its_head_embeds(tmp_path, backend, method, pool):
    model = tiny_model("qwen3").model
    model.save_pretrained(tmp_path)
    vectors, _ = pooled(tmp_path, backend, pooler_config={"seq_pooling_type": method})
    assert_close(vectors, [pool(states(model, ids)) for ids in INPUTS])


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_a_decoder_classifies(tmp_path, family):
    settings = transformers.AutoConfig.for_model(family, **DEFAULTS, id2label=dict(enumerate(LABELS)))
    model = randomized(transformers.AutoModelForSequenceClassification.from_config(settings))
    model.save_pretrained(tmp_path)
    assert_close(pooled(tmp_path)[0], [logits(model, ids) for ids in INPUTS])


def test_two_tokens_of_a_decoder_give_a_score(tmp_path):
    write_tiny_model(tmp_path, "qwen3")
    no, yes = tiny_tokenizer().convert_tokens_to_ids(["n", "y"])
    last = [logits(tiny_model("qwen3"), ids)[-1] for ids in INPUTS]
    vectors, pooling = pooled(tmp_path, pooler_config={"classifier_from_token": ["n", "y"]})
    assert_close(vectors, [[row[yes] - row[no]] for row in last])
    assert pooling.squash == "sigmoid"


@pytest.mark.parametrize(
    ("changes", "squash"),
    [
        ({}, "sigmoid"),
        ({"problem_type": "regression"}, "none"),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, "none"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}, "none"),
        ({"id2label": {"0": "a", "1": "b"}, "problem_type": "multi_label_classification"}, "sigmoid"),
    ],
)
def test_the_settings_say_what_makes_a_logit_a_score(tmp_path, changes, squash):
    write_encoder(tmp_path, labels=["score"])
    edit_config(tmp_path, **changes)
    assert outline_model(tmp_path).pooler.pooling.squash == squash


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"architectures": ["BertForTokenClassification"]}, "'BertForTokenClassification' is not supported"),
        ({"architectures": ["BertForSequenceClassification"]}, "classifier"),
        ({"num_hidden_layers": 1}, "encoder.layer.1"),
    ],
)
def test_an_encoder_that_we_would_compute_wrongly_is_refused(tmp_path, changes, message):
    write_encoder(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("is_encoder", "settings", "message"),
    [
        (True, {"runner": "generate"}, "no head to generate with"),
        (True, {"convert": "classify"}, "no head for that"),
        (True, {"pooler_config": {"pooling_type": "ALL"}}, "pooler_config is wrong"),
        (True, {"pooler_config": {"logit_bias": 1}}, "logit_bias"),
        (False, {"pooler_config": {"pooling_type": "MEAN"}}, "add --convert embed"),
        (False, {"runner": "generate", "convert": "embed"}, "cannot go with"),
        (False, {"pooler_config": {"classifier_from_token": ["no such", "y"]}}, "two tokens of the vocabulary"),
    ],
)
def test_wishes_that_cannot_be_met_are_refused(tmp_path, is_encoder, settings, message):
    (write_encoder if is_encoder else write_tiny_model)(tmp_path)
    with pytest.raises(ConfigError, match=message):
        load_configured(tmp_path, EngineConfig(model="m", **settings))


def add_modules(folder, mode):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": mode}))


# The settings that the published nomic-bert has, and llama.cpp's converter wants.
NOMIC = {
    **dict.fromkeys(["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"], False),
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "n_positions": 8192,
    "n_inner": 128,
    "activation_function": "swiglu",
    "rotary_emb_base": 1000,
}


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "labels"),
    [
        ("bert", None),
        ("distilbert", None),
        ("roberta", None),
        ("nomic_bert", None),
        ("roberta", ["score"]),
        ("distilbert", LABELS),
    ],
)
def test_llama_cpps_file_gives_what_its_folder_does(tmp_path, family, labels):
    write_encoder(tmp_path, family, labels, **({"type_vocab_size": 1} if family == "roberta" else {}))
    if family == "nomic_bert":
        edit_config(tmp_path, **NOMIC)
    if not labels:
        add_modules(tmp_path, "cls")
    expected, pooling = pooled(tmp_path)
    vectors, own = pooled(llama_cpp.convert(tmp_path, tmp_path / "model.gguf"))
    assert_close(vectors, expected)
    assert (own.methods, own.labels) == (pooling.methods, pooling.labels)


@pytest.mark.full
def test_a_file_whose_converter_dropped_half_of_the_head_is_refused(tmp_path):
    write_encoder(tmp_path, "bert", ["score"])
    with pytest.raises(CheckpointError, match="lacks the layer before its classifier"):
        load_model(llama_cpp.convert(tmp_path, tmp_path / "model.gguf"))


@pytest.mark.full
def test_qwen3s_embedder_and_reranker_match_llama_cpp(tmp_path):
    embedder = write_tiny_model(tmp_path / "embedder", "qwen3")
    add_modules(embedder, "lasttoken")
    path = llama_cpp.convert(embedder, tmp_path / "embedder.gguf")
    assert_close(pooled(path)[0], [llama_cpp.pooled(path, ids) for ids in INPUTS])

    reranker = write_tiny_model(tmp_path / "qwen3-reranker", "qwen3", vocab_size=352)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(reranker)
    path = llama_cpp.convert(reranker, tmp_path / "reranker.gguf")
    differences, pooling = pooled(path)
    assert_close(1 / (1 + np.exp(-differences)), [llama_cpp.pooled(path, ids)[:1] for ids in INPUTS])
    assert "{document}" in pooling.pair_template
