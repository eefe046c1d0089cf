import pytest

from headrace.cli.flags.model import read_template
from headrace.cli.main import parse_arguments
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.text.chat_template import ChatTemplate


def parse(*flags):
    return parse_arguments(["serve", "model", *flags])


def test_every_setting_of_the_engine_has_a_flag():
    assert set(EngineConfig.__struct_fields__) <= set(vars(parse()))


@pytest.mark.parametrize(("text", "value"), [("4096", 4096), ("1k", 1000), ("1K", 1024), ("1.5G", 3 << 29)])
def test_sizes_take_vllms_suffixes(text, value):
    assert parse("--kv-cache-memory-bytes", text).kv_cache_memory_bytes == value


@pytest.mark.parametrize("flags", [["--max-model-len", "1.5"], ["--api-key", ""], ["--dtype", "int3"]])
def test_a_wrong_flag_is_named(flags, capsys):
    with pytest.raises(SystemExit):
        parse(*flags)
    assert f"argument {flags[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_template_file_gives_the_same_prompt_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "chat.jinja").write_text("é\n{{ messages[0].content }}\n", encoding=encoding, newline=newline)
    template = ChatTemplate(read_template(str(tmp_path / "chat.jinja")), {})
    assert template.render([{"role": "user", "content": "hi"}]) == "é\nhi"


@pytest.mark.parametrize(("data", "words"), [(None, "No such file"), (b"\xe9{{", "not UTF-8"), (b"", "not a Jinja")])
def test_a_template_file_that_cannot_serve_says_why(tmp_path, data, words):
    if data is not None:
        (tmp_path / "chat.jinja").write_bytes(data)
    with pytest.raises(ConfigError, match=words):
        read_template(str(tmp_path / "chat.jinja"))


@pytest.mark.parametrize("command", [["serve", "--default-chat-template-kwargs"], ["bench", "--extra-body"]])
@pytest.mark.parametrize("depth", [500, 5000])
def test_json_that_is_too_deep_is_refused_by_its_flag(command, depth, capsys):
    with pytest.raises(SystemExit):
        parse_arguments([*command, '{"a":' * depth + "1" + "}" * depth])
    assert f"argument {command[1]}: " in capsys.readouterr().err
