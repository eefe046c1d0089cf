import pytest

from headrace.checkpoints.text_assets import load_text_assets
from headrace.cli.main import parse_arguments
from headrace.cli.model_flags import read_config
from headrace.engine.messages import Speculation
from headrace.inputs.speculation import plan_speculation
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
