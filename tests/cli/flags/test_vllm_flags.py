import json
import logging

import pytest

from headrace.cli.flags.model import load_model, read_config
from headrace.cli.main import main, parse_arguments
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.settings.engine_args import engine_config
from tests.support.backends.scripted import BACKEND, ScriptedModel
from tests.support.models.toy_tokenizers import byte_level
from tests.support.servers.server import serve_command


def config(line):
    return read_config(parse_arguments(["serve", *line.split()]))


def test_a_vllm_command_line_is_taken_with_one_note(caplog):
    line = (
        "--enforce-eager m --max_model_len=8K --trust_remote_code --swap-space 4 -O3 -pp 2 --kv-cache-dtype auto "
        "--enable-auto-tool-choice --tool-call-parser hermes --no-enable_prefix_caching --scheduling-policy priority "
        "-cc.mode 3 --override-generation-config.top_k 5 --override-generation-config.min_p=0.1 --no-enable-lora"
    )
    with caplog.at_level(logging.INFO):
        assert config(line) == EngineConfig(
            model="m",
            max_model_len=8192,
            tool_call_parser="hermes",
            enable_prefix_caching=False,
            override_generation_config={"top_k": 5, "min_p": 0.1},
        )
    (note,) = caplog.messages
    assert note.endswith(
        ": --enforce-eager, --trust-remote-code, --compilation-config, --optimization-level, "
        "--pipeline-parallel-size, --swap-space"
    )


@pytest.mark.parametrize("line", ["--model m", "m --max-model-len -1", "m --max-model-len auto"])
def test_other_ways_to_say_the_defaults(line):
    assert config(line) == EngineConfig(model="m")


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-tower-connector-lora",
        "--lora-target-modules q_proj v_proj",
        "--hf-overrides {}x",
        "--middleware auth.Check",
        "--kv-cache-dtype fp8",
        "--task transcription",
    ],
)
def test_a_flag_that_would_change_answers_or_security_is_refused_by_name(flags, capsys):
    assert main(["chat", "m", *flags.split()]) == 1
    assert f"{flags.split()[0]} is not supported: " in capsys.readouterr().err


def test_engine_arguments_from_a_file_follow_the_same_table():
    arguments = {"model": "m", "enforce_eager": True, "enable_lora": False, "max_model_len": "2k", "seed": None}
    assert engine_config(arguments) == EngineConfig(model="m", max_model_len=2000)
    for name, value in {"disable_sliding_window": True, "max_modle_len": 1, "max_num_seqs": "many"}.items():
        with pytest.raises(ConfigError, match=name):
            engine_config(arguments | {name: value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_supplies_flags_and_the_command_line_wins(tmp_path, encoding):
    text = """
        model: m
        port: 9000
        api-key: [old, older]
        served_model_name: [é, -b]
        tensor-parallel-size: 4
        enable-prefix-caching: false
        enforce-eager: true
        override-generation-config: {temperature: 0.5}
        revision:
    """
    (path := tmp_path / "serve.yaml").write_text(text, encoding=encoding, newline="\r\n")
    args = parse_arguments(["serve", "--api_key", "new", "--config", str(path), "-tp", "1"])
    assert (args.port, args.api_key, args.served_model_name) == (9000, ["new"], ["é", "-b"])
    expected = EngineConfig(model="m", enable_prefix_caching=False, override_generation_config={"temperature": 0.5})
    assert read_config(args) == expected
    assert config(f"other --config={path}").model == "other"


def test_a_config_files_values_are_taken_as_they_were_typed(tmp_path):
    (path := tmp_path / "serve.yaml").write_text("api-key: [0123, 1_0, 12:30]\nserved-model-name: 1.10\nport: 08000")
    args = parse_arguments(["serve", "m", "--config", str(path)])
    assert (args.api_key, args.served_model_name, args.port) == (["0123", "1_0", "12:30"], ["1.10"], 8000)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: [", "not valid YAML"),
        ("port: !!python/name:os.sep", "not valid YAML"),
        ("--port 1", "port: 8000"),
        ("", "name a"),
        ("pin-prompt: a\npin_prompt: b", "line 2: pin-prompt is given twice"),
        ("port: 1\napi-key:", "line 2: api-key is empty"),
        ("allowed-origins: []", "allowed-origins is empty"),
    ],
)
def test_a_config_file_that_cannot_serve_says_why(tmp_path, text, words):
    (tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(ConfigError, match=words):
        config(f"--config {tmp_path / 'serve.yaml'}")


def test_help_leaves_out_the_flags_that_do_nothing(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    shown = capsys.readouterr().out
    assert "--pin-prompt" in shown and "--enforce-eager" not in shown and "--hf-overrides" not in shown


def load(folder, *flags):
    llm = load_model(parse_arguments(["serve", str(folder), "--backend", BACKEND, *map(str, flags)]))
    llm.shutdown()
    return llm


def test_sampling_defaults_come_from_the_override_then_from_the_chosen_file(tmp_path):
    ScriptedModel(tmp_path, temperature=0.7, top_k=20)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/generation_config.json").write_text('{"top_p": 0.5}')
    override = ["--override-generation-config", json.dumps({"top_k": 5})]
    assert load(tmp_path, *override).sampling_defaults == {"temperature": 0.7, "top_k": 5}
    assert load(tmp_path, "--generation-config", "vllm").sampling_defaults == {}
    assert load(tmp_path, "--generation-config", tmp_path / "other").sampling_defaults == {"top_p": 0.5}


@pytest.mark.parametrize(("override", "words"), [('{"top_p": 7}', "top_p must be"), ('{"topk": 1}', "'topk'")])
def test_an_override_that_would_take_no_effect_is_refused(tmp_path, override, words):
    ScriptedModel(tmp_path)
    with pytest.raises(ConfigError, match=words):
        load(tmp_path, "--override-generation-config", override)


async def test_the_tokenizer_and_the_templates_variables_can_be_replaced(tmp_path):
    (other := tmp_path / "other").mkdir()
    ScriptedModel(tmp_path)
    ScriptedModel(other, byte_level(bos=True), "{{ a }}{{ b }}")
    llm = load(tmp_path, "--tokenizer", other, "--default-chat-template-kwargs", '{"a": 1, "b": 2}')
    prompt = await llm.prompts.from_chat([{"role": "user", "content": ""}], chat_template_kwargs={"b": 3})
    assert prompt.text == "13" and len(llm.get_tokenizer().encode("a")) == 2


def test_an_unknown_parser_is_refused_with_the_known_ones(tmp_path):
    ScriptedModel(tmp_path)
    with pytest.raises(ConfigError, match=r"hermes.*'pythonic'"):
        load(tmp_path, "--tool-call-parser", "pythonic")


def test_pinned_prompts_are_cached_for_their_first_request(tmp_path):
    ScriptedModel(tmp_path)
    texts = {tmp_path / "a.txt": "Be brief.\nVery brief. " * 5, tmp_path / "b.txt": "Be kind. " * 9}
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    with serve_command(tmp_path, "--backend", BACKEND, *(f"--pin-prompt={path}" for path in texts)) as server:
        for text in texts.values():
            messages = [{"role": "system", "content": text}, {"role": "user", "content": "hi"}]
            usage = server.client.chat.completions.create(model="", messages=messages).usage
            assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens == len("hi") + 2
