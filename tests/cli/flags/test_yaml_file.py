import tracemalloc

import pytest

from headrace.cli.flags.model import read_config
from headrace.cli.main import parse_arguments
from headrace.config import EngineConfig
from headrace.errors import ConfigError


def aliases(first, brackets="[]"):
    """Nine lists, each with ten aliases of the one before."""
    lines = [f"a0: &a0 {first}"]
    for level in range(1, 10):
        items = [f"*a{level - 1}" if brackets == "[]" else f"k{key}: *a{level - 1}" for key in range(10)]
        lines.append(f"a{level}: &a{level} {brackets[0]}{', '.join(items)}{brackets[1]}")
    return "\n".join(lines)


REFUSED = {
    "lists of aliases": (aliases("x"), "counting its aliases"),
    "maps of aliases": (aliases("x", "{}"), "counting its aliases"),
    "merged aliases": (aliases("{a: 1}").replace("[", "{<<: [").replace("]", "]}"), "counting its aliases"),
    "aliases of a long text": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 1000}]", "counting its aliases"),
    "its own alias": ("port: &a [*a]", "nested more than 100 deep"),
    "deep lists": ("port: " + "[" * 200 + "]" * 200, "nested more than 100 deep"),
    "deeper maps": ("port: " + "{a: " * 600 + "}" * 600, "nested more than 100 deep"),
    "maybe": ("enforce-eager: !!bool maybe", "line 1: enforce-eager is not valid YAML"),
    "maybe in a map": ("port: 1\nhf-overrides: {a: !!bool maybe}", "line 2: hf-overrides is not valid YAML"),
    "no time": ("hf-overrides: {a: !!timestamp soon}", "not valid YAML"),
    "no number": ("hf-overrides: {a: !!float ''}", "not valid YAML"),
    "no list": ("port: !!seq text", "not valid YAML"),
    "no text": ("port: !!str [1]", "not valid YAML"),
    "a list as a key": ("[a]: 1", "for each flag"),
    "a line with a key": ("api-key: [secret", "not valid YAML: line 1"),
    "two values for one": ("port: [1, 2]", "takes one value"),
    "another file": ("config: other.yaml", "cannot name another file"),
    "twice, once shortened": ("max-model-len: 1\nmax-model: 2", "line 2: max-model-len is given twice"),
    "an empty guard, shortened": ("api-k:", "api-key is empty"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_file_is_refused_in_one_line_and_little_memory(tmp_path, case):
    text, words = REFUSED[case]
    (tmp_path / "a.yaml").write_text(text)
    parse_arguments(["serve", "m"])  # its imports are not counted
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=words) as caught:
            parse_arguments(["serve", "--config", str(tmp_path / "a.yaml")])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    (line,) = str(caught.value).splitlines()
    assert "secret" not in line
    assert peak < 10e6


def test_a_file_takes_any_of_vllms_flags_and_a_few_aliases(tmp_path):
    (tmp_path / "a.yaml").write_text(
        """
        model: &name m
        served-model-name: [*name, other]
        tensor-parallel: 4
        cudagraph-capture-sizes: [1, 2]
        headless: false
        hf-token: false
        enable-prefix-caching: "false"
        compilation-config: {mode: 3}
        speculative-config: {method: ngram}
        """
    )
    args = parse_arguments(["serve", f"--config={tmp_path}/a.yaml", "-tp", "2"])
    assert args.served_model_name == ["m", "other"]
    assert read_config(args) == EngineConfig(
        model="m", tensor_parallel_size=2, enable_prefix_caching=False, speculative_config={"method": "ngram"}
    )


def test_a_second_file_does_not_hide_the_first(tmp_path):
    (tmp_path / "keys.yaml").write_text("api-key: secret")
    (tmp_path / "port.yaml").write_text("port: 0")
    with pytest.raises(ConfigError, match="--config is given twice"):
        parse_arguments(["serve", "--config", str(tmp_path / "keys.yaml"), "--config", str(tmp_path / "port.yaml")])
