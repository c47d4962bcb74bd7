"""Files as people save them."""

import csv
import gzip
import io
import json
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minirl.chat.format import ChatFormat
from minirl.config.settings import DataSettings
from minirl.data import readers
from minirl.data.columns import COLUMNS
from minirl.data.prepare import Preparer
from minirl.data.sources import DataSource, read_rows
from minirl.errors import InputError
from minirl.text import MAX_CHARACTERS, normalise_name
from tests.data.chat import assistant, user
from tests.toy_tokenizers import make_tokenizer

ROWS = [
    {"prompt": 'Café, or "tea"; it\u2019s', "completion": " 007"},
    {"prompt": "two\nlines ${x}", "completion": "NA"},
    {"prompt": "2024-01-02", "completion": "null"},
]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def table(rows, delimiter=",", **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def zipped(text):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr(zipfile.ZipInfo("sheet.xml"), text, zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def arrow_stream(rows):
    batch = pa.RecordBatch.from_pylist(rows)
    stream = io.BytesIO()
    with pa.ipc.new_stream(stream, batch.schema) as writer:
        writer.write_batch(batch)
    return stream.getvalue()


def read(name, content, encoding=None):
    with TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(readers.read_file(path, COLUMNS, encoding))


def values(name, content, encoding=None):
    return [
        {normalise_name(key): value for key, value in record.values.items()} for record in read(name, content, encoding)
    ]


TEXTS = {
    "lines.jsonl": lines(ROWS),
    "lines.json": lines(ROWS),
    "blank-lines.JSONL": "\n" + lines(ROWS).replace("}\n", "}\n \n"),
    "joined.jsonl": lines(ROWS[:1]) + "\ufeff" + lines(ROWS[1:]),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "commas.csv": table(ROWS),
    "semicolons.csv": "sep=;\n" + table(ROWS, ";"),
    "tabs.tsv": table(ROWS, "\t"),
    "tabs.csv": table(ROWS, "\t"),
    "title.csv": "Prompt,\nExported in May; do not edit,\n,\n" + table(ROWS) + ",\n\n",
    "header.csv": table(ROWS).replace("prompt,completion", " Prompt ,COMPLETION"),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "spaced.csv": table(ROWS, "|", quoting=csv.QUOTE_ALL).replace("|", ", "),
}
SAVES = {
    "utf-8": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "cp1252": lambda text: text.replace("\ufeff", "").encode("cp1252"),
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
}


@pytest.mark.parametrize("name", TEXTS)
def test_every_way_of_saving_gives_the_same_text(name):
    for how, save in SAVES.items():
        assert values(name + ".gz" * (how == "gzip"), save(TEXTS[name])) == ROWS, how


def test_guesses_are_reported(data, tmp_path, capsys):
    path = tmp_path / "rows.csv"
    path.write_bytes(TEXTS["title.csv"].encode("cp1252"))
    assert data(path, "completions").train.fingerprint == data(ROWS, "completions").train.fingerprint
    report = capsys.readouterr().err
    assert "3 not UTF-8, read as Windows-1252" in report
    assert "1 after skipped lines" in report


def test_a_named_encoding_is_used_as_it_is(data, tmp_path):
    rows, path = [{"prompt": "Zażółć", "completion": " gęślą jaźń"}], tmp_path / "rows.csv"
    path.write_bytes(table(rows).encode("cp1250"))
    assert data(path, "completions", encoding="cp1250").train.fingerprint == data(rows, "completions").train.fingerprint
    with pytest.raises(InputError, match=r"rows\.csv cannot be read: line 2 is not utf-8"):
        data(path, "completions", encoding="utf-8")
    with pytest.raises(InputError, match="no text encoding named base64"):
        data(path, "completions", encoding="base64")


SYMBOLS = ["12\u00d734=", "7÷2=3.5", "x² + y² = r²", "∀ x ∈ s, f x ≤ 0", "so good 😂😂", "│ └── a.py", "这部电影很好"]


@seeded
@given(st.lists(st.sampled_from(SYMBOLS), min_size=1, max_size=3), st.sampled_from([1, 10, 300]))
def test_utf_8_that_is_rich_in_symbols_is_not_taken_for_another_encoding(texts, copies):
    rows = [{"prompt": text, "completion": f" {n}"} for n, text in enumerate(texts * copies)]
    assert values("a.jsonl", lines(rows)) == rows


WESTERN = ["Café: the third season", "Où est passé l\u2019été ?", "Schöne Grüße aus Köln!", "¿Qué pasó? ¡Sí, señor!"]


@seeded
@given(st.lists(st.sampled_from(WESTERN), min_size=1, max_size=3), st.integers(1, 100), st.sampled_from(list(SAVES)))
def test_western_languages_are_read_at_any_length(texts, copies, how):
    rows = [{"prompt": text, "completion": f" is good, or so say {n}."} for n, text in enumerate(texts * copies)]
    assert values("a.csv", SAVES[how](table(rows))) == rows


def test_plain_text_is_one_row_a_line():
    assert values("a.txt", "one, two\r\n\r\n 007\u2028x\n") == [{"text": "one, two"}, {"text": " 007\u2028x"}]


def test_tables_with_one_column_no_quoting_or_messages_in_cells():
    assert values("a.csv", 'prompt\none, two\n"three; four"\n') == [{"prompt": "one, two"}, {"prompt": "three; four"}]
    assert values("a.tsv", 'prompt\tid\n"Hi" I said\t1\n') == [{"prompt": '"Hi" I said', "id": "1"}]
    turns = [user("it's"), assistant("b")]
    rows = [{"prompt": json.dumps(turns), "chosen": repr(turns), "rejected": '{"role": is text'}]
    assert values("a.csv", table(rows)) == [{"prompt": turns, "chosen": turns, "rejected": '{"role": is text'}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": oops}\n', r"row 2 \(line 3\): not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "cut', "row 2: not valid JSON"),
        ("a.jsonl", "prompt,completion\na,b\n", "not valid JSON.*as .jsonl because of its name"),
        ("a.jsonl", b"PAR1\x15\x04\x81\x8d\x00\x90", "as .jsonl because of its name"),
        ("a.json", '[{"prompt": "a"},', "cut short"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "row 1: the key 'prompt' appears twice"),
        ("a.jsonl", "7", "row 1: a row must be"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "line 3: the row has 3 cells"),
        ("a.csv", "prompt,completion\na\n", "line 2: the row has 1 cells"),
        ("a.csv", 'prompt,completion\n"a,b\nc,d\n', "line 2: a quote is not closed"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: the header names 'prompt' twice"),
        ("a.csv", "q,a\n1,2\n", "no header.*'q,a'"),
        ("a.csv", zipped(table(ROWS * 9)), "workbook"),
        ("a.txt", b"a\n" + "Приветствие".encode("cp1251"), "line 2 is not utf-8.*data.encoding"),
        ("a.txt", "It\u2019s très bon\n".encode() * 50 + b"caf\xe9", "line 51 is not utf-8"),
        ("a.txt", "この映画はとても良かった\n".encode("shift_jis") * 9, "line 1 is not utf-8.*data.encoding"),
        ("a.txt", b"a" * 100 + b"\n\0", "line 2: a zero byte"),
        ("a.txt.gz", gzip.compress(b"abc" * 100, mtime=0)[:-9], "cannot be read"),
        ("a.parquet", "not parquet", "cannot be read"),
        ("a.arrow", arrow_stream([{"prompt": "abc"}]).replace(b"abc", b"a\xffc"), "cannot be read"),
        ("a.docx", "", "cannot tell the format"),
    ],
)
def test_broken_files_name_the_place_and_the_cause(name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "start", "repeated", "times", "end", "message"),
    [
        ("a.jsonl", '{"prompt": "', "a", MAX_CHARACTERS, '"}', "characters"),
        ("a.jsonl", '{"prompt": "', "a", 3 * MAX_CHARACTERS, "", "Unterminated string"),
        ("a.csv", 'prompt\n"', "a" * 999 + "\n", MAX_CHARACTERS // 999, '"', "characters"),
        ("a.txt", "", "a", MAX_CHARACTERS + 1, "", "characters"),
        ("a.jsonl", '{"prompt": "a", "x": ', "[", 70, "]" * 70 + "}", "levels deep"),
        ("a.jsonl", '{"prompt": "a", "x": ', "[", 100_000, "", "levels deep"),
        ("a.jsonl", '{"messages": "', "[", 100_000, '"}', "levels deep"),
    ],
    ids=range(7),
)
def test_rows_past_the_limits_are_refused(tmp_path, name, start, repeated, times, end, message):
    (tmp_path / name).write_text(start + repeated * times + end)
    with pytest.raises(InputError, match=message):
        list(read_rows(DataSource(name, (tmp_path / name,)), "prompts", DataSettings(path=name)))


def nested(leaves, keys):
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=6
    )


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=20)


@seeded
@given(
    st.lists(st.fixed_dictionaries({"prompt": nested(SCALARS, st.text(max_size=3))}), max_size=4),
    st.sampled_from([lines, json.dumps, lambda rows: json.dumps(rows, indent=1)]),
)
def test_json_comes_back_exactly(rows, dump):
    """The encoding is named, since a few random characters are too little to tell it from."""
    assert json.dumps(values("a.json", dump(rows), "utf-8")) == json.dumps(rows)


CELLS = st.text(st.sampled_from("a0 ,;|\t\n\"'\\é\u2028中"), max_size=8)


@seeded
@given(
    st.lists(st.fixed_dictionaries({"prompt": CELLS.filter(str.strip), "completion": CELLS}), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([how for how in SAVES if how != "cp1252"]),
)
def test_tables_come_back_exactly(rows, delimiter, how):
    encoding = how if how.startswith("utf") else "utf-8"
    assert values("a.csv", SAVES[how](table(rows, delimiter)), encoding) == rows


@seeded
@given(st.sampled_from(list(TEXTS)), st.integers(0, 150), st.integers(0, 20), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused_by_name(name, at, cut, noise):
    content = TEXTS[name].encode()
    try:
        records = read(name, content[:at] + noise + content[at + cut :])
    except InputError as error:
        assert name in str(error)
    else:
        assert all(isinstance(record.values, dict) for record in records)


def test_any_mix_of_columns_gives_whole_examples_or_is_refused_by_row():
    renderer = ChatFormat(make_tokenizer(template="thinking"))
    message = st.builds(dict, role=st.sampled_from(["system", "user", "assistant"]), content=st.sampled_from(["", "a"]))
    odd = nested(st.sampled_from([None, 1, "a"]), st.sampled_from(["role", "content", "messages"]))
    value = st.sampled_from(["", "a", "a b", "1", "\n\nHuman: a\n\nAssistant:"]) | st.lists(message, max_size=3) | odd
    layouts = ["prompt completion label", "prompt chosen rejected", "chosen rejected", "messages label", "text"]
    layouts += ["instruction output history", "input preferred_output non_preferred_output", "messages chosen rejected"]
    rows = st.sampled_from(layouts).flatmap(lambda names: st.fixed_dictionaries(dict.fromkeys(names.split(), value)))
    extras = st.dictionaries(st.sampled_from(sorted(COLUMNS)), value, max_size=1)

    @settings(seeded, max_examples=250)
    @given(rows, extras, st.booleans())
    def check(row, extra, as_chat):
        source = mock.Mock(records=lambda settings: [readers.Record("the row", row | extra)])
        for kind, count in {"prompts": 0, "completions": 1, "labelled": 1, "pairs": 2}.items():
            try:
                found = list(Preparer(DataSettings(path="", as_chat=as_chat), kind, renderer, 24, 4).table(source))
            except InputError as error:
                assert str(error).startswith("the row: ")
                continue
            for stored in found:
                assert stored["prompt"] and len(stored["completions"]) == count
                assert all(0 < len(ids) <= 24 - len(stored["prompt"]) for ids in stored["completions"])
                assert (stored["label"] is not None) == (kind == "labelled")

    check()
