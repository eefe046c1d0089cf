import json

import pytest

from headrace.bench.data.files import read_rows
from headrace.bench.data.layouts import Row
from headrace.bench.data.selection import select
from headrace.bench.data.shapes import chat_jobs, intent_jobs
from headrace.bench.data.synthetic import prefix_repetition_jobs, random_jobs
from headrace.bench.data.tokens import token_counter
from headrace.bench.job import BenchError

PROMPTS = ["Où est ma carte, s'il vous plaît ?", 'Say "hi"; then stop']
CSV = 'id,prompt\n1,"Où est ma carte, s\'il vous plaît ?"\n2,"Say ""hi""; then stop"\n'
FILES = {
    "commas.csv": CSV,
    "semicolons.csv": 'ID;Prompt \n1;Où est ma carte, s\'il vous plaît ?\n;\n\n2;"Say ""hi""; then stop"\n',
    "title.csv": f"Prompts for May,\n,\n{CSV}",
    "fenced.csv": f"```csv\n{CSV}```\n",
    "hint.csv": f"sep=,\n{CSV}",
    "tabs.tsv": f"TEXT\tlabel\n{PROMPTS[0]}\ta\nTEXT\tlabel\n{PROMPTS[1]}\n",
    "one column.csv": f"prompt\n{PROMPTS[0]}\n{PROMPTS[1]}\n",
    "lines.txt": f"{PROMPTS[0]}  \n\n{PROMPTS[1]}",
    "lines.jsonl": f"{json.dumps({'Prompt': PROMPTS[0]})}\n\n{json.dumps({'text': PROMPTS[1]})}\n",
    "objects.txt": "\n".join(json.dumps({"prompt": prompt}) for prompt in PROMPTS),
    "list.json": json.dumps(PROMPTS, indent=2, ensure_ascii=False),
    "no suffix": "\n".join(json.dumps({"messages": [{"role": "User", "content": prompt}]}) for prompt in PROMPTS),
}


def user(text):
    return [{"role": "user", "content": text}]


def count_words(text):
    return len(text.split())


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_same_prompts_however_it_was_saved(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"):
        for newline in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_bytes(FILES[name].replace("\n", newline).encode(encoding))
            assert read_rows(tmp_path / name) == [Row(user(prompt)) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"prompt\nfine\nO\xf9", "line 3: byte 0xF9 is not UTF-8"),
        ("a.csv", b"id,body\n1,x", "line 1: no header has a column called prompt"),
        ("a.csv", b'Title\nid,prompt\n1,"two\nlines"\n2,a,b', "line 5: 3 cells under a header of 2"),
        ("a.csv", b'id,prompt\n1,a\n2,"open\n3,b\n', "line 3: a quoted cell does not end"),
        ("a.csv", b"id,prompt\n1,a\nid,max_tokens,prompt\n", "line 3: 3 cells"),
        ("a.csv", b"prompt;Max Tokens\na;1.000", "line 2: max_tokens must be a whole number"),
        ("a.csv", b"prompt;max_tokens\na;1,25E+01", "line 2: max_tokens must be a whole number"),
        ("a.csv", b"\r\n", "is empty"),
        ("a.csv", b"PK\x03\x04", "a workbook"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": b}', "line 3: not JSON at column 12"),
        ("a.jsonl", b'{"prompt": "a"}\n{"body": "b"}', "line 2: no field is called prompt"),
        ("a.jsonl", b'{"prompt": 7}', "line 1: expected text, not 7"),
        ("a.json", b'[{"conversations": []}, {"conversations": "x"}]', "entry 2: a conversation must be a list"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_line_and_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BenchError, match=f"{name}.*{message}"):
        read_rows(tmp_path / name)


@pytest.mark.parametrize("length", ["32", "32.0", '"32,00"', "3.2E+01", '"3,20e1"'])
def test_a_row_may_bring_its_system_prompt_and_its_length(tmp_path, length):
    (tmp_path / "a.csv").write_text(f"System,Customer says,Output-Tokens\nBe brief,Hello,{length}\n,Bye,\n")
    assert read_rows(tmp_path / "a.csv", column="customer says") == [
        Row([{"role": "system", "content": "Be brief"}, *user("Hello")], 32),
        Row(user("Bye")),
    ]


def test_sharegpt_is_filtered_as_vllm_does_and_the_drops_are_counted_aloud(tmp_path, caplog):
    lengths = [(4, 4), (1024, 1024), (3, 9), (1025, 9), (9, 3), (1000, 1049), (9,), ()]
    talks = [{"conversations": [{"from": "human", "value": "w " * words} for words in talk]} for talk in lengths]
    (tmp_path / "a.json").write_text(json.dumps(talks))
    rows = read_rows(tmp_path / "a.json", "sharegpt")
    jobs = select(rows, 100, 0, count_words, None, oversample=False)
    assert sorted((count_words(job.text), job.max_tokens) for job in jobs) == [(4, 4), (1024, 1024)]
    assert "Dropped 6 of the 8 rows read" in caplog.text
    assert "1 with a prompt over 1024 tokens" in caplog.text
    assert len(select(rows, 100, 0, count_words, 2, oversample=False)) == 4


def test_repeating_prompts_is_said_aloud(caplog):
    assert len(select([Row(user("a")), Row(user("b"))], 5, 0, count_words, None, oversample=True)) == 5
    assert "Only 2 prompts are usable" in caplog.text


def test_a_file_without_prompts_is_refused():
    with pytest.raises(BenchError, match="no usable prompt: 1 with no prompt"):
        select([Row([])], 5, 0, count_words, None, oversample=True)


def test_shapes_have_their_lengths_in_a_real_tokenizer(real_folder):
    count = token_counter(str(real_folder))
    assert {count(job.text) for job in random_jobs(20, 0, 100, 8, 50, 0)} <= {150, 151}
    assert all(720 < count(job.text) < 790 for job in intent_jobs(20, 0))
    assert all(200 < count(job.text) < 210 for job in chat_jobs(20, 0))


def test_shapes_share_what_they_should_and_no_more():
    assert len({job.text for job in intent_jobs(500, 0)}) == 500
    jobs = prefix_repetition_jobs(30, 0, prefix_len=20, suffix_len=10, num_prefixes=3, output_len=1)
    assert len({tuple(job.text.split()[:20]) for job in jobs}) == 3
    assert len({job.text for job in jobs}) == 30
    assert {job.max_tokens for job in random_jobs(200, 0, 1, 10, 0, 0.2)} == {8, 9, 10, 11, 12}
