import pytest

from headrace.errors import HeadraceError
from headrace.learning.examples import Example, gather
from headrace.learning.files import Reading, described_labels, read_examples, read_labels, split_labels

EXPECTED = [("Where is it?", "card"), ("Pay me back", "refund")]


def read(tmp_path, text, name="a.csv", **options):
    (tmp_path / name).write_text(text)
    reading = Reading(**options)
    examples = read_examples(tmp_path / name, reading, {})
    reading.check_named()
    return examples


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Customer Message;Intent Name\nPay me back;refund\nWhere is it?;card\n"),
        ("a.csv", "id,description,Text,type,LABEL\n1,x,Where is it?,y,card\n2,x,Pay me back,y,refund\n"),
        ("a.csv", "意图,问题\ncard,Where is it?\nrefund,Pay me back\n"),
        ("a.jsonl", '{"text": "Where is it?", "label": "card"}\n{"Label": "refund ", "TEXT": "Pay me back"}'),
    ],
)
def test_columns_are_found_by_their_usual_names(tmp_path, name, text):
    assert [example[1:] for example in read(tmp_path, text, name).entries] == EXPECTED


def test_a_named_column_goes_before_the_usual_ones(tmp_path):
    text = "text,Said,label,Desk\nx,Where is it?,y,card\nx,Pay me back,z,refund\n"
    examples = read(tmp_path, text, text_columns=["said"], label_columns=["DESK"])
    assert [example[1:] for example in examples.entries] == EXPECTED
    with pytest.raises(HeadraceError, match=r"--text-column: no column is called 'sayd' .*'Said'"):
        read(tmp_path, text, text_columns=["sayd"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "text,intent,category\na,b,c\n", "'intent', 'category' could each hold the label.*--label-column"),
        ("a.csv", "text,message,label\na,b,c\n", "'text', 'message' could each hold the text"),
        ("a.csv", "said,label\na,b\n", r"\('said', 'label'\) is known to hold the text"),
        ("a.csv", "text,desk\na,b\n", "is known to hold the label"),
        ("a.csv", "Pay me back,refund\n", "no header .* add a header"),
        ("a.csv", "Where is it?,question\nPay me back,refund\nWhy?,question\n", "no header .* add a header"),
        ("a.csv", "text,label\n", "has no example"),
        ("a.csv", "text,label\na,x\n\nb,X\nc,\n", "rows 2, 4: every example has the label 'x'"),
        ("a.jsonl", '{"text": "a", "label": "x"}\n{"text": "b", "label": ["x", "y"]}', "line 2: 'label' must be one"),
        ("a.jsonl", '{"text": "a", "label": "x"}\n7', "line 2: expected an object"),
    ],
)
def test_what_cannot_be_learnt_from_is_refused_with_its_cause(tmp_path, name, text, message):
    with pytest.raises(HeadraceError, match=f"{name}.*{message}"):
        read(tmp_path, text, name)


def test_a_file_in_a_code_page_needs_its_name(tmp_path):
    (tmp_path / "a.csv").write_text("文本,标签\n查询余额,余额\n卡丢了,挂失\n", "gbk")
    with pytest.raises(HeadraceError, match=r"line 1: byte 0x.. is not UTF-8.*--encoding"):
        read_examples(tmp_path / "a.csv", Reading(), {})
    assert list(read_examples(tmp_path / "a.csv", Reading(encoding="gbk"), {}).labels) == ["余额", "挂失"]


def test_odd_rows_are_named_and_the_rest_is_learnt(tmp_path, caplog):
    examples = read(tmp_path, "text,label\na,Lost card\nb,\nc,lost_card\nd,lost_card\n,x\nA ,x\nc,lost_card\ne, \n")
    assert "rows 3, 9: left out, as the label is empty" in caplog.text
    assert "row 6: left out, as the text is empty" in caplog.text
    assert "rows 2, 7: 'a' has the labels 'lost_card' and 'x'" in caplog.text
    assert "'lost_card' and 'Lost card' are taken as one label" in caplog.text
    assert [example.row for example in examples.entries] == [2, 4, 5, 7]


def test_numbers_are_labels_too_and_only_names_with_a_meaning_are_learnt(tmp_path):
    examples = read(tmp_path, '{"text": "a", "label": 0}\n{"text": "b", "label": 1.0}', "a.jsonl")
    assert examples.lessons() == [("a", "0"), ("b", "1")]
    examples = gather([Example(1, "a", "lostCard")], {"B2": "money back", "余额": ""}, "test")
    assert [text for text, _ in examples.lessons()] == ["a", "money back", "lost Card", "余额"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "card: a lost card\n\nDESC:def\n"),
        ("a.csv", "Name;Description\ncard;a lost card\nDESC:def;\n"),
        ("a.jsonl", '{"label": "card", "description": "a lost card"}\n{"label": "DESC:def"}'),
    ],
)
def test_a_file_of_labels_may_describe_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_labels(tmp_path / name, Reading()) == {"card": "a lost card", "DESC:def": ""}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["1", "1", "1.0", "01", "-1", "-1.00", "1.10", "1.1"], ["-1", "01", "1", "1.1", "1.10"]),
        (["--", "-", "+", "++"], ["+", "++", "-", "--"]),
        (["score_-1", "Score -1", "score_1", "score-1"], ["score_-1", "score_1"]),
    ],
)
def test_a_sign_tells_labels_apart_and_a_decimal_point_does_not(labels, expected):
    rows = [Example(row, f"text {row}", label) for row, label in enumerate(labels)]
    assert list(gather(rows, {}, "test").labels) == expected


def test_a_first_label_that_could_name_a_column_of_texts_is_a_label(tmp_path):
    (tmp_path / "a.txt").write_text("question\ncomplaint\n")
    assert list(read_labels(tmp_path / "a.txt", Reading())) == ["question", "complaint"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b", {"a": "", "b": ""}),
        ("a: x, y", {"a": "x, y"}),
        ("a: x, y, b=z,w", {"a": "x, y", "b": "z,w"}),
        ("a, b: x, c", {"a": "", "b": "x", "c": ""}),
        ("a; b: x, y", {"a": "", "b": "x, y"}),
    ],
)
def test_a_list_that_begins_with_a_description_keeps_the_commas_in_each(text, expected):
    assert described_labels(split_labels(text)) == expected
