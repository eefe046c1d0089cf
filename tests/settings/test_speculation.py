import json
import shutil

import pytest

from headrace.checkpoints.text_assets import load_text_assets
from headrace.cli.flags.model import read_config
from headrace.cli.main import parse_arguments
from headrace.engine.messages import Speculation
from headrace.registry.needs import measure
from headrace.settings.speculation import plan_speculation
from tests.support.models.toy_tokenizers import byte_level


@pytest.fixture(scope="module")
def tokenizer(real_folder):
    return load_text_assets(real_folder).tokenizer


def plan(tokenizer, *flags):
    return plan_speculation(read_config(parse_arguments(["serve", "m", *map(str, flags)])), tokenizer)


def test_the_engine_chooses_unless_told(tokenizer):
    assert plan(tokenizer) == Speculation(is_on=None)
    assert plan(tokenizer, "--no-speculation", "--spec-method", "ngram") == Speculation(is_on=False)


@pytest.mark.parametrize(
    "flags",
    [
        ["-sc", '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}'],
        ["--speculative-config.method", "ngram", "--spec-tokens", 3, "--speculative-config.prompt_lookup_max", 4],
        ["--speculative-model", "[ngram]", "--num-speculative-tokens", 3, "--ngram-prompt-lookup-max", 4],
    ],
)
def test_lookup_in_each_of_vllms_spellings(tokenizer, flags):
    assert plan(tokenizer, *flags) == Speculation(is_on=True, longest_draft=3, longest_match=4)


def test_a_draft_model_runs_beside_the_model_in_a_smaller_cache(tokenizer, real_folder):
    draft = plan(tokenizer, "--spec-model", real_folder, "--threads", 3, "--kv-cache-memory-bytes", "8G").draft
    assert draft.model_path == str(real_folder)
    assert (draft.config.threads, draft.config.kv_cache_memory_bytes) == (3, 2**30)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--spec-method", "eagle3", "--spec-model", "x"], "the method 'eagle3' is not supported"),
        (["--spec-method", "draft_model"], "needs a model"),
        (["--spec-model", "/no/such/folder"], "/no/such/folder"),
        (["--spec-tokens", 0], "num_speculative_tokens"),
    ],
)
def test_what_cannot_be_used_is_dropped_with_one_line(tokenizer, caplog, flags, cause):
    assert plan(tokenizer, *flags) == Speculation(is_on=None)
    (record,) = caplog.records
    assert cause in record.getMessage()


def test_a_draft_model_with_another_vocabulary_is_dropped(real_folder, caplog):
    assert plan(byte_level(), "--spec-model", real_folder).draft is None
    assert "another vocabulary" in caplog.text


def test_keys_that_are_not_read_are_named(tokenizer, caplog):
    assert plan(tokenizer, "-sc", '{"num_speculative_tokens": 100, "modle": "x"}').longest_draft == 100
    (record,) = caplog.records
    assert record.getMessage().endswith("keys of speculative_config: modle")


def test_a_draft_model_that_cannot_be_opened_takes_no_memory_and_stops_nothing(real_folder, tmp_path, caplog):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real_folder / name, tmp_path)
    (tmp_path / "model.safetensors").symlink_to(real_folder / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["Unknown"], "model_type": "unknown"}))

    def draft_bytes(*flags):
        return measure(read_config(parse_arguments(["serve", "m", *map(str, flags)])), real_folder).draft

    assert draft_bytes("--spec-model", real_folder) > 0
    assert draft_bytes("--spec-model", real_folder, "--no-speculation") == 0
    assert draft_bytes("--spec-model", tmp_path) == 0
    assert draft_bytes("--spec-method", "eagle") == 0
    assert not caplog.records  # the one line comes when the model loads
