"""`headrace classify`"""

import csv
import json
from html.parser import HTMLParser

import openpyxl
import pytest

from headrace.cli.main import main
from headrace.learning.classifier import Classifier

MARKUP = "<script>alert(1)</script> my card is lost"


@pytest.fixture
def classify(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: main(["classify", *map(str, words)])


def test_each_row_keeps_its_columns_and_gains_a_label_and_a_confidence(classify, bank, tmp_path, capfd, caplog):
    (tmp_path / "a.csv").write_text("Ticket;Message\n007;=I lost my card\n8;\n9;Tell me a joke\n", "utf-16")
    assert classify("a.csv", "--examples", bank, "--min-confidence", "0.4") == 0
    header, lost, empty, joke = csv.reader(capfd.readouterr().out.splitlines())
    assert header == ["Ticket", "Message", "label", "confidence"]
    assert lost[:3] == ["007", "'=I lost my card", "lost_card"] and float(lost[3]) > 0.9
    assert empty == ["8", "", "", "0"]
    assert joke[2] == "" and float(joke[3]) < 0.4
    assert "By cross-validation, with each of the 40 examples" in caplog.text
    assert "not calibrated" not in caplog.text


def test_labelled_messages_are_measured_and_their_text_stays_text_in_the_report(classify, bank, tmp_path, caplog):
    rows = [(MARKUP, "refund"), ("What is my balance?", "Balance"), ("Where is my refund?", "refund")]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text, "label": label}) for text, label in rows))
    assert classify("a.jsonl", "--examples", bank, "-o", "out/a.xlsx", "--report", "a.html") == 0
    header, *written = openpyxl.load_workbook(tmp_path / "out/a.xlsx").active.values
    assert header == ("text", "label", "predicted_label", "confidence")
    assert [row[2] for row in written] == ["lost_card", "balance", "refund"]
    assert "On the 3 labelled rows of a.jsonl: accuracy 66.7%, macro F1 55.6%" in caplog.text
    assert "refund taken for lost_card (1), as in row 1" in caplog.text
    assert "1 of the rows are among the examples" in caplog.text

    tags = []
    texts = []
    page = HTMLParser()
    page.handle_starttag = lambda tag, attributes: tags.append(tag)
    page.handle_data = texts.append
    page.feed((tmp_path / "a.html").read_text())
    assert MARKUP in texts and "script" not in tags and tags.count("svg") == 2


def test_labels_alone_work_and_are_said_not_to_be_calibrated(classify, tmp_path, capfd, caplog):
    (tmp_path / "a.txt").write_text("Someone stole my card\nWhat does a dollar cost in yen?\n")
    assert classify("a.txt", "--format", "jsonl", "--labels", "lost card, B: exchange rates, balance") == 0
    assert [json.loads(line)["label"] for line in capfd.readouterr().out.splitlines()] == ["lost card", "B"]
    assert "Confidence is not calibrated" in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.csv -o old.csv", "old.csv exists"),
        ("a.csv --report old.csv", "old.csv exists"),
        ("a.csv -o a.csv --overwrite", "an input is never overwritten"),
        ("a.csv -o new.csv --report new.csv", "both name"),
        ("a.csv -o new.xls", "are not written"),
        ("a.csv --fallback-below 0.5", "needs --fallback"),
        ("a.csv --fallback x --fallback-below 0.5 --min-confidence 0.5", "must be above"),
        ("absent.csv", "cannot read absent.csv"),
        ("broken.csv -o new.csv", "broken.csv, line 3: 3 cells"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(classify, bank, tmp_path, capfd, words, message):
    files = {"a.csv": "text\nhello\n", "old.csv": "old", "broken.csv": "id,text\n1,a\n2,b,c\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert classify(*words.split(), "--examples", bank) == 1
    said = capfd.readouterr()
    assert message in said.err and not said.out
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


@pytest.mark.full
def test_an_interrupted_run_leaves_the_old_output(classify, bank, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "old.csv").write_text("old")
    monkeypatch.setattr(Classifier, "stream", interrupt)
    assert classify(bank, "--examples", bank, "-o", "old.csv", "--overwrite") == 130
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.csv": "old"}
