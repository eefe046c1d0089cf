import pytest

from headrace.cli.flags.files import read_text
from headrace.errors import ConfigError

TEXTS = ["Où", "hi", "+/v8 x", "a ~{ b ~}", "# coding: latin-1\né", "\x1b[31mred", "Say 我的卡丢了"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_short_or_odd_text_is_read_as_it_was_written(tmp_path, encoding):
    for text in TEXTS:
        (tmp_path / "a").write_text(text, encoding=encoding, newline="\r\n")
        assert read_text(tmp_path / "a", "--flag") == text


@pytest.mark.parametrize(("text", "encoding"), [("Où est-il ?", "cp1252"), ("Привет", "cp1251"), ("我的卡丢了", "gbk")])
def test_a_legacy_encoding_is_never_guessed(tmp_path, text, encoding):
    (tmp_path / "a").write_text(f"first\n{text}", encoding=encoding)
    with pytest.raises(ConfigError, match=r"line 2: byte 0x.. is not UTF-8 text; save the file as UTF-8"):
        read_text(tmp_path / "a", "--flag")
