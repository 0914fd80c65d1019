"""Files as people and programs really save them, and files that are broken."""

import json

import pytest

from ebbstore import EbbstoreError, InvalidInput
from ebbstore.importers import import_file
from tests.harness.faults import set_limit
from tests.importers.samples import CHAT, CLAUDE, contents, entries, lines, said, save
from tests.support import TRANSCRIPTS

pytestmark = pytest.mark.sqlite_only

VARIANTS = {
    "BOM": lambda records: "\ufeff" + lines(records),
    "CRLF": lambda records: lines(records).replace("\n", "\r\n"),
    "CR": lambda records: lines(records).replace("\n", "\r"),
    "blank lines": lambda records: "\n" + lines(records).replace("\n", "\n \t\n\n"),
    "no last line end": lambda records: lines(records)[:-1],
    "joined files with BOMs": lambda records: "".join("\ufeff" + lines([r]) for r in records),
    "escaped": lambda records: "".join(json.dumps(r) + "\n" for r in records),
    "pretty records": lambda records: "\n".join(json.dumps(r, indent=2) for r in records),
    "list": lambda records: json.dumps(records, separators=(",", ":")),
    "pretty list": lambda records: json.dumps(records, indent="\t").replace("\n", "\r\n"),
    "request body": lambda records: json.dumps({"messages": records}),
    "UTF-16": lambda records: lines(records).encode("utf-16"),
    "UTF-16 without a BOM": lambda records: lines(records).encode("utf-16-be"),
}


def check_variants(store, folder, records, file="log.jsonl"):
    clean = import_file(store, save(folder, records, file))
    assert clean.outputs
    for name, write in VARIANTS.items():
        # An import into the same conversation compares each entry's value, time and meta.
        report = import_file(store, save(folder, write(records), file))
        assert (report.messages, report.outputs, report.skipped) == (0, 0, clean.skipped), name
        assert report.already == clean.messages + clean.outputs, name


@pytest.mark.parametrize("records", [CLAUDE, CHAT])
def test_ordinary_variants_give_the_same_result(store, tmp_path, records):
    check_variants(store, tmp_path, records)


@pytest.mark.skipif(not TRANSCRIPTS.is_dir(), reason="needs the real transcripts")
def test_variants_of_the_real_transcripts_give_the_same_result(store, tmp_path):
    for number, path in enumerate(sorted(TRANSCRIPTS.glob("*.json*"))):
        data = path.read_bytes()
        is_list = path.suffix == ".json"
        records = json.loads(data) if is_list else [json.loads(x) for x in data.splitlines()]
        check_variants(store, tmp_path, records, f"real-{number}.jsonl")


@pytest.mark.parametrize("variant", ["CRLF", "escaped", "pretty list", "UTF-16"])
def test_where_a_read_ends_changes_nothing(store, tmp_path, monkeypatch, variant):
    records = [said([{"n": [-1.5e-30, True, None, float("-inf"), "🙂\\"]}]), *CHAT]
    import_file(store, save(tmp_path, records))
    path = save(tmp_path, VARIANTS[variant](records))
    for size in range(1, 110):
        set_limit(monkeypatch, "import read bytes", size)
        assert import_file(store, path).already == 6


def test_a_last_line_cut_at_any_byte_waits_for_the_next_import(store, tmp_path):
    last = lines([said([{"é🙂\x01": [-1.5e30, True, False, None]}])]).encode()
    for cut in range(1, len(last) - 1):
        report = import_file(store, save(tmp_path, lines(CHAT).encode() + last[:cut]))
        assert (report.skipped, len(entries(store))) == ({"last line cut short": 1}, 5)
    assert import_file(store, save(tmp_path, lines(CHAT).encode() + last)).messages == 1


GOOD = lines(CHAT[:1])
BROKEN = {
    "line 3: This is not valid JSON": GOOD + '\n{"role": oops}\n' + GOOD,
    "line 2: This is not valid JSON: Expecting value": GOOD + '{"role": oops}',
    "line 2: This is not valid JSON: Invalid control": GOOD + '{"role": "us\n' + GOOD,
    "line 2: This is not valid JSON: Expecting prop.* line 3": GOOD + '{"role": "user",\n' + GOOD,
    "line 3: This is not valid JSON: Expecting value": GOOD + "\noops",
    "line 2: The file is cut short": GOOD + '{"role":\n' + GOOD,
    "line 1: The file is cut short in": '{"messages": [{"role": "user", "content": "hi"}, {"ro',
    "line 6: The file is cut short": json.dumps(CHAT, indent=1)[:70],
    "no closing bracket": json.dumps(CHAT)[:-1],
    "line 2: .*a comma is missing": f"[{GOOD}{GOOD}]",
    "line 2: More follows the list": f"{json.dumps(CHAT)}\n{json.dumps(CHAT)}",
    "line 2: A second conversation": lines([{"messages": CHAT}] * 2),
    "line 1, message 2: This is neither": lines([{"messages": [said("hi"), 7]}]),
    "line 2: This is neither": GOOD + '{"name": "my-package"}\n',
    "line 2: The role must be a str": GOOD + '{"role": 7, "content": "hi"}\n',
    "line 2: This user record has no message": GOOD + '{"type": "user"}\n',
    "line 2: This is not UTF-8 text": (GOOD + '{"role": "user", "content": "é"}').encode("cp1252"),
    "line 1: This is not UTF-8 text": b"\x89PNG\r\n",
    "line 2: JSON may nest 200": GOOD + '{"role": "tool", "content": %s}' % ("[" * 201 + "]" * 201),
    "line 2: .*nested too deeply": GOOD + "[" * 100_000,
    "line 2: .*too many digits": GOOD + '{"role": "tool", "content": %s}' % ("1" * 5000),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_file_is_refused_whole_with_its_line_and_cause(store, tmp_path, cause):
    path = save(tmp_path, BROKEN[cause])
    with pytest.raises(EbbstoreError, match=cause) as caught:
        import_file(store, path)
    message = str(caught.value)
    assert message.startswith(f"{path}, line ") and message.isprintable()
    assert message.endswith("Nothing was imported from this file.")
    assert contents(store) == []


@pytest.mark.parametrize("bad", [b"{oops}", b'"\xff"'])
def test_line_numbers_hold_far_into_a_file(store, tmp_path, bad):
    good = lines([said("é" * 500)] * 700).replace("\n", "\r\n\r\n").encode()
    with pytest.raises(InvalidInput, match="line 1401: "):
        import_file(store, save(tmp_path, good + bad + b"\r\n" + good))
    assert contents(store) == []
