"""generation_config.json, with transformers as the judge of what each key means."""

import json
from contextlib import contextmanager

import pytest
import torch
import transformers

from headrace import LLM, SamplingParams, StructuredOutputsParams
from headrace.config import EngineConfig
from headrace.errors import CheckpointError
from headrace.settings import generation_config
from headrace.settings.generation_config import read_generation_config
from tests.support.backends.scripted import BACKEND, ScriptedModel
from tests.support.models.tiny_models import write_tiny_model
from tests.support.servers.server import serve_in_thread
from tests.support.servers.ways import on

PROMPT = [5, 40, 41, 42, 60, 61]
LENGTH = 24


@contextmanager
def loaded(folder, **settings):
    llm = LLM(folder, **settings)
    try:
        yield llm
    finally:
        llm.shutdown()


def read(**keys):
    return read_generation_config(keys, EngineConfig(model="m"))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


def transformers_answer(folder, **keys):
    """Also leaves the keys in the folder's file."""
    keys = {"do_sample": False, "eos_token_id": 2, "max_new_tokens": LENGTH} | keys
    (folder / "generation_config.json").write_text(json.dumps(keys))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return model.generate(torch.tensor([PROMPT]), tokenizer=tokenizer)[0, len(PROMPT) :].tolist()


def printable_pair(plain, folder):
    """The text of the first two neighbours in the answer that are both printable ASCII."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = (tokenizer.decode(plain[at : at + 2]) for at in range(len(plain) - 2))
    return next(text for text in texts if text.isascii() and text.isprintable())


KEYS = {  # each from the answer that the model gives without them
    "do_sample": lambda plain, _: {"temperature": 1.5, "repetition_penalty": 1.5},
    "suppress_tokens": lambda plain, _: {"suppress_tokens": [plain[2], plain[5], 10**6]},
    "begin_suppress_tokens": lambda plain, _: {"begin_suppress_tokens": [plain[0]]},
    "bad_words_ids": lambda plain, _: {"bad_words_ids": [plain[3:6], [plain[9]]]},
    "bad_words_ids begun in the prompt": lambda plain, _: {"bad_words_ids": [[*PROMPT[-2:], plain[0]]]},
    "stop_strings": lambda plain, folder: {"stop_strings": printable_pair(plain, folder)},
    "no_repeat_ngram_size": lambda plain, _: {"no_repeat_ngram_size": 1},
    "min_new_tokens": lambda plain, _: {"eos_token_id": [2, plain[3]], "min_new_tokens": 4, "min_length": 99},
    "min_length": lambda plain, _: {"eos_token_id": [2, plain[3]], "min_length": len(PROMPT) + 4},
}


@pytest.mark.parametrize("case", KEYS)
def test_the_answer_is_that_of_transformers(tiny, case):
    plain = transformers_answer(tiny)
    keys = KEYS[case](plain, tiny)
    without = transformers_answer(tiny, eos_token_id=keys.get("eos_token_id", 2))
    expected = transformers_answer(tiny, **keys)
    assert expected != without
    with loaded(tiny, dtype="float32", threads=1) as llm:
        (output,) = llm.generate({"prompt_token_ids": PROMPT}, use_tqdm=False)
    assert output.outputs[0].token_ids == expected


# In transformers these choose a cache, a speed-up or what else is returned, or act only beside a key that is refused.
CHANGE_NO_ANSWER = """
    use_cache cache_implementation cache_config max_cache_len low_memory prefill_chunk_size compile_config
    disable_compile continuous_batching_config use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule
    assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit
    assistant_lookbehind target_lookbehind assistant_ensemble_weight speculation_type output_attentions
    output_hidden_states output_scores output_logits return_dict_in_generate num_return_sequences renormalize_logits
    remove_invalid_values pad_token_id bos_token_id decoder_start_token_id early_stopping length_penalty
    num_beam_groups diversity_penalty transformers_version _from_model_config
"""


def test_every_key_of_transformers_is_honoured_or_refused_or_changes_no_answer():
    honoured = {*generation_config._Keys.__struct_fields__, "eos_token_id"}
    others = transformers.GenerationConfig().to_dict().keys() - honoured - set(CHANGE_NO_ANSWER.split())
    assert len(others) > 15
    for key in others:
        with pytest.raises(CheckpointError, match=f'{key} would change the answers.*"{key}": null'):
            read(do_sample=key != "penalty_alpha", **{key: 0.5})


def test_a_file_with_all_of_transformers_defaults_asks_for_nothing_but_greedy_answers():
    generation = read(**transformers.GenerationConfig._get_default_generation_params())
    assert (generation.defaults["temperature"], generation.max_length, generation.rules([2], 100)) == (0, None, None)


@pytest.mark.parametrize(
    ("key", "value"),
    [("top_p", 7), ("max_new_tokens", 0), ("suppress_tokens", "a"), ("bad_words_ids", [1]), ("stop_strings", [""])],
)
def test_a_wrong_value_stops_the_start_by_name(key, value):
    with pytest.raises(CheckpointError, match=f"config, {key} "):
        read(**{key: value})


def test_values_are_read_as_people_write_them():
    assert read(top_k=20.0, temperature="0.5", top_p=None).defaults == {"top_k": 20, "temperature": 0.5}
    assert read(do_sample="false", temperature=5).defaults == {"temperature": 0}


def test_the_operator_can_drop_a_key_and_sample_a_greedy_model(tmp_path):
    ScriptedModel(tmp_path, num_beams=4, do_sample=False)
    with pytest.raises(CheckpointError, match="num_beams"):
        LLM(tmp_path, backend=BACKEND)
    with loaded(tmp_path, backend=BACKEND, override_generation_config={"num_beams": None, "temperature": 0.5}) as llm:
        assert llm.get_default_sampling_params().temperature == 0.5


def test_max_length_limits_only_a_request_that_sets_no_limit(tmp_path):
    ScriptedModel(tmp_path, max_length=7).say(end="ok")
    with loaded(tmp_path, backend=BACKEND) as llm:
        outputs = llm.generate(["abc"] * 2, [SamplingParams(max_tokens=None), SamplingParams(max_tokens=9)])
    assert [len(output.outputs[0].token_ids) for output in outputs] == [4, 9]


def test_the_models_stop_strings_end_an_answer_that_is_not_decoded(tmp_path):
    ScriptedModel(tmp_path, stop_strings=["END"]).say("ok", " EN", "D", end="ok")
    with loaded(tmp_path, backend=BACKEND) as llm:
        (choice,) = llm.generate("hi", SamplingParams(detokenize=False))[0].outputs
    assert (choice.text, len(choice.token_ids), choice.stop_reason) == ("", 3, "END")


def test_a_constraint_that_leaves_no_other_token_comes_before_the_models_bans(tiny):
    transformers_answer(tiny, no_repeat_ngram_size=1, min_new_tokens=20)
    with loaded(tiny, threads=1) as llm:
        params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="[01]{5}"))
        (choice,) = llm.generate("a", params)[0].outputs
    assert (len(choice.text), choice.finish_reason) == (5, "stop")


@pytest.fixture(scope="module")
def ruled(tmp_path_factory):
    script = ScriptedModel(tmp_path_factory.mktemp("ruled"), do_sample=False, stop_strings="END", suppress_tokens=[77])
    with serve_in_thread(script.config(override_generation_config={"max_new_tokens": 5}), grpc=True) as server:
        server.script = script
        yield server


@on()
def test_the_file_holds_on_every_protocol(way, ruled, submitted):
    ruled.script.say("ok", " EN", "D", end="ok")
    assert way.ask(ruled, stop=["other"])[:2] == ("ok ", "stop")
    assert submitted[0].params.token_rules.model.banned.singles == [77]
    assert submitted[0].params.temperature == 0


@on()
def test_the_operators_max_new_tokens_is_a_cap(way, ruled):
    ruled.script.say(end="ok")
    assert way.ask(ruled, max_tokens=20)[:2] == ("ok" * 5, "length")
    assert way.ask(ruled, max_tokens=2).text == "okok"
