"""All of a row's prompt is sent, and nothing else."""

import json
import random

import pytest
from tokenizers import Tokenizer

from headrace.bench.data.files import read_rows
from headrace.bench.job import BenchError
from tests.support.backends.scripted import ScriptedModel
from tests.support.models.toy_tokenizers import byte_level
from tests.support.servers.mock_server import mock_server

PLAIN = "--no-findings --keep-cache --no-oversample --backend openai-chat --max-concurrency 1 --dataset-path"
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def turn(role, content):
    return {"role": role, "content": content}


def user(content):
    return [turn("user", content)]


LAYOUTS = {
    "Alpaca": ({"instruction": "Translate a word", "input": "a", "output": "x"}, user("Translate a word\n\na")),
    "Alpaca, no input": ({"instruction": "Do", "input": "", "output": "x"}, user("Do")),
    "Alpaca, with its training text": (
        {"instruction": "Do", "input": "this", "output": "Done", "text": "Task: Do\nInput: this\nAnswer: Done"},
        user("Do\n\nthis"),
    ),
    "a prompt made from the question": ({"question": "Why?", "prompt": "Q: Why?\nA:"}, user("Q: Why?\nA:")),
    "Dolly": ({"instruction": "Sum up", "context": "Long", "response": "x"}, user("Sum up\n\nLong")),
    "SQuAD": ({"question": "Who?", "context": "Ann ran.", "answers": {}}, user("Ann ran.\n\nWho?")),
    "OpenOrca": ({"system_prompt": "Be kind", "question": "Hi"}, [turn("system", "Be kind"), *user("Hi")]),
    "MMLU": ({"question": "1+1?", "choices": ["1", 2], "answer": 1}, user("1+1?\n\nA. 1\nB. 2")),
    "ARC": ({"question": "Q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}}, user("Q\n\nA. x\nB. y")),
    "lettered columns": ({"Question": "Q", "A": "x", "B": "y"}, user("Q\n\nA. x\nB. y")),
    "Ollama's options": ({"prompt": "Q", "options": {"seed": 1}}, user("Q")),
    "history": ({"query": "c", "history": [["a", "b"]]}, [*user("a"), turn("assistant", "b"), *user("c")]),
    "MT-Bench": ({"question_id": 1, "turns": ["first", "second"]}, user("first")),
    "a batch": ({"custom_id": "1", "body": {"messages": user("Hi")}}, user("Hi")),
    "a prompt of messages": ({"prompt": user("Hi"), "completion": []}, user("Hi")),
    "a system text beside messages": ({"system": "S", "messages": user("Hi")}, [turn("system", "S"), *user("Hi")]),
    "messages beside a prompt": (
        {"prompt": "Hi", "messages": [turn("system", "S"), *user("Hi"), turn("assistant", "x")]},
        [turn("system", "S"), *user("Hi")],
    ),
    "a system text beside ShareGPT": (
        {"system": "S", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "x"}]},
        [turn("system", "S"), *user("Hi")],
    ),
    "white space": ({"prompt": "def f():\n    "}, user("def f():\n    ")),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_whole_prompt(tmp_path, name):
    record, messages = LAYOUTS[name]
    (tmp_path / "a.json").write_text(json.dumps([record]))
    assert [row.messages for row in read_rows(tmp_path / "a.json")] == [messages]


def test_alpacas_rows_reach_the_server_apart_from_a_table_too(bench, tmp_path):
    (tmp_path / "a.csv").write_text("Instruction;Input;Output\nTranslate;cat;x\nTranslate;dog;y\n")
    with mock_server() as mock:
        bench(mock.url, f"--disable-shuffle {PLAIN}", tmp_path / "a.csv")
    assert [body["messages"] for body in mock.bodies] == [user("Translate\n\ncat"), user("Translate\n\ndog")]


def test_tools_and_calls_are_part_of_the_prompt(bench, tmp_path):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    messages = [*user("Hi"), turn("assistant", "") | {"tool_calls": [CALL]}, turn("tool", "5") | {"tool_call_id": "1"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages, "tools": tools}))
    with mock_server() as mock:
        bench(mock.url, PLAIN, tmp_path / "a.jsonl")
        bench(mock.url, PLAIN.replace("openai-chat", "openai"), tmp_path / "a.jsonl")
    assert (mock.bodies[0]["messages"], mock.bodies[0]["tools"]) == (messages, tools)
    assert "weather" in mock.bodies[1]["prompt"] and "arguments" in mock.bodies[1]["prompt"]


def test_rows_that_differ_only_in_what_is_not_sent_are_pointed_out(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("instruction,review\nRate it,Good\nRate it,Bad\n")
    read_rows(tmp_path / "a.csv")
    assert "All prompts are the same: the rows differ only in review" in caplog.text


@pytest.mark.parametrize(
    "total", ["Total,4096", "TOTAL:,", 'Grand Total,"4,096"', "Summe,=SUM(B2:B3)", "Total,64\n,\n"]
)
def test_a_spreadsheets_total_is_skipped_with_a_note(tmp_path, caplog, total):
    (tmp_path / "a.csv").write_text(f"prompt,max_tokens\nTotal,32\nTotal recall,32\n{total}")
    assert [row.messages for row in read_rows(tmp_path / "a.csv")] == [user("Total"), user("Total recall")]
    assert "Line 4 is a spreadsheet's total" in caplog.text


@pytest.mark.parametrize("depth", [150, 400, 100_000])
@pytest.mark.parametrize(
    "form", ['{"prompt": %s}', '{"messages": [{"content": %s}]}', '{"messages": [{"tool_calls": %s}]}', "[%s]"]
)
def test_deep_nesting_is_refused_in_one_line(tmp_path, depth, form):
    (tmp_path / "a.json").write_text(form % ('[{"text": ' * depth + '"a"' + "}]" * depth))
    with pytest.raises(BenchError, match=r"^.{20,250}$"):
        read_rows(tmp_path / "a.json")


def sharegpt(path, talks):
    path.write_text(json.dumps([{"conversations": [{"value": text} for text in talk]} for talk in talks]))
    return path


@pytest.mark.parametrize("flag", ["--tokenizer", "--model"])
def test_sharegpt_is_picked_measured_and_sent_as_by_vllms_script(bench, tmp_path, flag):
    ScriptedModel(tmp_path, byte_level(bos=True))
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    talks = [[f"{number} is asked", "zq" * (number % 3) + "z"][: 1 + bool(number % 7)] for number in range(40)]
    with mock_server() as mock:
        bench(mock.url, f"--seed 3 --num-prompts 10 {PLAIN}", sharegpt(tmp_path / "a.json", talks), flag, tmp_path)

    pairs = [talk for talk in talks if len(talk) == 2]
    random.Random(3).shuffle(pairs)
    lengths = [(prompt, len(tokenizer.encode(answer))) for prompt, answer in pairs]
    expected = [(prompt, length) for prompt, length in lengths if length >= 4][:10]
    assert [(body["messages"][0]["content"], body["max_tokens"]) for body in mock.bodies] == expected
    assert 4 in dict(expected).values()  # which it has only with BOS
    assert {body["temperature"] for body in mock.bodies} == {0}


def test_short_chinese_turns_are_kept_without_a_tokenizer(bench, tmp_path):
    with mock_server() as mock:
        bench(mock.url, PLAIN, sharegpt(tmp_path / "a.json", [["我的卡丢了怎么办", "请先挂失。"]]))
    assert [body["max_tokens"] for body in mock.bodies] == [5]
