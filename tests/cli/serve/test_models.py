"""Which models `serve` has, and with which settings."""

import os

import pytest

from headrace.cli.serve.models import Wishes
from headrace.errors import ConfigError

FILE = """
version: 2
max-num-seqs: 8
seed: 1
models:
  chat:
    model: owner/weights
    max_num_seqs: 4
    seed: 2
  owner/embedder:
    served-model-name: [embed, vectors]
  twin: {model: owner/weights, max-num-seqs: 4, seed: 2}
"""


def wishes(tmp_path, line, text=FILE):
    (tmp_path / "a.yaml").write_text(text)
    return Wishes([*line.split(), "--config", str(tmp_path / "a.yaml")])


def test_the_line_beats_a_models_own_flags_and_those_beat_the_common_ones(tmp_path):
    given = wishes(tmp_path, "chat other --seed 3")
    settings = [(model.names, model.slot.config) for model in given.models()]
    assert [(names, config.model, config.max_num_seqs, config.seed) for names, config in settings] == [
        (["chat"], "owner/weights", 4, 3),
        (["other"], "other", 8, 3),
    ]
    assert given.machine() is None


def test_with_no_model_named_the_files_models_join_the_machines_on_demand(tmp_path):
    given = wishes(tmp_path, "")
    chat, embedder, twin = given.models()
    assert (embedder.names, embedder.slot.config.model) == (["embed", "vectors"], "owner/embedder")
    assert (chat.slot.on_demand, twin.slot) == (True, chat.slot)
    assert given.machine().pattern.config.max_num_seqs == 8


def test_the_file_can_name_the_models_and_each_can_get_a_name(tmp_path):
    models = wishes(tmp_path, "--served-model-name x y", "model: [a, b]").models()
    assert [(model.names, model.slot.config.model) for model in models] == [(["x"], "a"), (["y"], "b")]


@pytest.mark.parametrize(
    ("line", "text", "words"),
    [
        ("a", "version: 3", "reads versions 1 and 2"),
        ("a", "models: [a, b]", "write each one's name"),
        ("a", "models: {a: {port: 1}}", "a: --port is not a flag that a model can have"),
        ("a", "models: {a: {seed: soon}}", "a: argument --seed"),
        ("a", "models: {a: {max-num-seqs: 0}}", "--config: a: .*max_num_seqs must be"),
        ("a", "models: {a: , a: }", "the model a is given twice"),
        ("a b", "models: {a: {served-model-name: b}}", "two models have the name 'b'"),
        ("a b --served-model-name x", "", "one name for each of the 2 models"),
        ("a --models-dir .", "", "cannot go with MODEL"),
        ("--models-dir nowhere", "", "nowhere is not a folder"),
        ("--revision old", "", "--revision needs a MODEL"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, line, text, words):
    with pytest.raises(ConfigError, match=words):
        given = wishes(tmp_path, line, text)
        given.models()
        given.machine()


def test_a_config_from_a_pipe_holds_for_every_reading():
    reader, writer = os.pipe()
    os.write(writer, b"model: chat\nmodels: {chat: {model: weights, max-num-seqs: 3}}")
    os.close(writer)
    try:
        for _ in range(2):
            (model,) = Wishes(["--config", f"/dev/fd/{reader}"]).models()
            assert (model.names, model.slot.config.max_num_seqs) == (["chat"], 3)
    finally:
        os.close(reader)
