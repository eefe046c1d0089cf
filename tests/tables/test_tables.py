import csv
import io
import json
import os
import tracemalloc
from datetime import datetime

import openpyxl
import pytest

from headrace.tables.records import TableError
from headrace.tables.table import Table
from headrace.tables.writers import row_writer

FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "\t=1", "\uff1d1+1", '=HYPERLINK("http://example.invalid")']


def values(path, **options):
    return [record.value for record in Table(path, ["text"], **options)]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def written(form, rows):
    file = io.BytesIO()
    with row_writer(file, form, list(rows[0])) as write:
        for row in rows:
            write(row)
    return file.getvalue()


def test_the_sheet_with_a_header_is_found_and_its_cells_keep_their_types(tmp_path):
    day = datetime(2024, 3, 1)
    rows = [["Export"], [], [None, "Text", "When"], [None, " hi ", day], [], [None, "=1+1", 7]]
    path = workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=rows)
    records = list(Table(path, ["text"]))
    assert [(each.row, each.value) for each in records] == [
        (4, {"Text": "hi", "When": day}),
        (6, {"Text": "=1+1", "When": 7}),
    ]


def test_two_likely_sheets_are_listed_and_one_can_be_named(tmp_path):
    path = workbook(tmp_path / "a.xlsx", May=[["text"], ["a"]], June=[["text"], ["b"]])
    with pytest.raises(TableError, match="'May', 'June' could each be meant"):
        values(path)
    assert values(f"{path}#june") == [{"text": "b"}]
    with pytest.raises(TableError, match="no sheet is called 'July'"):
        values(f"{path}#July")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "Text\n\nid,text\n1,a\n", [{"id": "1", "text": "a"}]),
        ("a.csv", ",text,note,note,\n0,a,b,c,\n", [{"column 1": "0", "text": "a", "note": "b", "note (4)": "c"}]),
        ("a.csv", "text\na, b; c|d\te\n", [{"text": "a, b; c|d\te"}]),
        ("a.tsv", 'text\tid\n"Hi" she said\t1\n', [{"text": '"Hi" she said', "id": "1"}]),
        ("a.txt", "text\tid\na\t1\n", [{"text": "a", "id": "1"}]),
        ("a.txt", "a\ntext\nb\n", ["a", "text", "b"]),
        ("a.txt", "Text, or call me if you can\nb\n", ["Text, or call me if you can", "b"]),
        ("a.jsonl", '{"text": "a"}\n{\n"text": "b"\n}\n', [{"text": "a"}, {"text": "b"}]),
    ],
)
def test_odd_files_lose_nothing(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert values(tmp_path / name) == expected


def test_rows_are_numbered_as_a_spreadsheet_does(tmp_path):
    (tmp_path / "a.csv").write_text('text,id\n"two\nlines",1\n\nb,2\n')
    assert [(each.row, each.place) for each in Table(tmp_path / "a.csv", ["text"])] == [(2, "line 2"), (4, "line 5")]


def test_a_code_page_is_used_only_for_a_file_that_is_not_unicode(tmp_path):
    for encoding in ("gbk", "utf-8", "utf-16"):
        (tmp_path / "a.csv").write_text("text\n查询余额\n", encoding)
        assert values(tmp_path / "a.csv", code_page="gbk") == [{"text": "查询余额"}]


def test_a_pipe_can_be_read_twice():
    reading, writing = os.pipe()
    os.write(writing, b"id,text\n1,a\n")
    os.close(writing)
    table = Table(f"/dev/fd/{reading}", ["text"])
    os.close(reading)
    assert list(table) == list(table) != []


@pytest.mark.parametrize(
    ("name", "head", "line"), [("a.csv", "id,text\n", "1,%s\n"), ("a.jsonl", "", '{"text": "%s"}\n')]
)
def test_a_long_file_is_never_held_whole(tmp_path, name, head, line):
    (tmp_path / name).write_text(head + line % ("x" * 1000) * 4000)
    tracemalloc.start()
    count = sum(1 for _ in Table(tmp_path / name, ["text"]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 4000 and peak < 1_000_000


@pytest.mark.parametrize(("form", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_formulas_are_written_as_text_and_numbers_as_they_are(form, delimiter):
    harmless = ["-5", "+1.5e3", "a=b", "two\rlines", 'say "hi", twice']
    text = written(form, [{"=name": cell} for cell in FORMULAS + harmless]).decode()
    cells = [cell for (cell,) in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)]
    assert cells == ["'=name", *(f"'{formula}" for formula in FORMULAS), *harmless]


def test_a_workbook_holds_formulas_as_text_and_long_ids_whole():
    data = written("xlsx", [{"=name": cell} for cell in [*FORMULAS, "#N/A", 12345678901234567, "bell\x07", 0.5]])
    cells = [cell for (cell,) in openpyxl.load_workbook(io.BytesIO(data)).active.iter_rows()]
    assert [cell.value for cell in cells] == ["=name", *FORMULAS, "#N/A", "12345678901234567", "bell\ufffd", 0.5]
    assert {cell.data_type for cell in cells[:-1]} == {"s"}


def test_json_lines_keep_their_values():
    row = {"text": "=查询\ud83d", "tags": [1, None], "label": None}
    assert json.loads(written("jsonl", [row])) == row


def test_a_last_message_is_no_total_and_a_repeated_header_is_counted(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,Good\nID,Text\n2,Average\nAverage,1.5\n")
    table = Table(tmp_path / "a.csv", ["text"])
    assert [record.value["text"] for record in table] == ["Good", "Average"]
    total, repeats = table.notes
    assert "Line 5 is a spreadsheet's total" in total
    assert "repeat the header are skipped: 1" in repeats


@pytest.mark.parametrize(
    ("form", "expected"),
    [("csv", "text\n\\x1b[2J\\x9b卡\n"), ("jsonl", '{"text": "\\u001b[2J\\u009b卡"}\n')],
)
def test_a_text_cannot_steer_a_terminal(form, expected):
    class Terminal(io.BytesIO):
        def isatty(self):
            return True

    terminal = Terminal()
    with row_writer(terminal, form, ["text"]) as write:
        write({"text": "\x1b[2J\x9b卡"})
    assert terminal.getvalue().decode() == expected


def test_a_label_that_reads_like_a_columns_name_makes_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("Said,Desk\nHello,other\nWhy?,question\nWhen?,question\n")
    with pytest.raises(TableError, match="no header has a column called question"):
        Table(tmp_path / "a.csv", ["question"])
    (tmp_path / "a.csv").write_text("Author,Support\nid,question\n1,Why?\nID,question\n")
    assert [record.value for record in Table(tmp_path / "a.csv", ["question"])] == [{"id": "1", "question": "Why?"}]


@pytest.mark.parametrize(
    ("name", "text", "is_noted"),
    [
        ("a.csv", "Why?,question\nHello,other\n", True),
        ("a.csv", "7,question\n8,other\n", True),
        ("a.csv", "hi,question\nwhy,question\n", True),
        ("a.txt", "question\nHello\n", True),
        ("a.csv", "question\nHello\n", False),
        ("a.csv", "Ticket no.,question\n7,Why?\n", False),
    ],
)
def test_a_first_row_that_may_be_data_is_not_taken_for_the_header_silently(tmp_path, name, text, is_noted):
    (tmp_path / name).write_text(text)
    table = Table(tmp_path / name, ["question"])
    assert len(list(table)) == 1
    assert ["Line 1" in note and "is taken for the header" in note for note in table.notes] == [True] * is_noted
