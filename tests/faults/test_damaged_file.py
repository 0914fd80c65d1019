"""Whatever happens to the file: the right answers, or an error of ours and a failed verify."""

import random
from contextlib import closing

import pytest

from ebbstore import Attachment, EbbstoreError, Store, StoreCorrupt
from tests.support import Clock, repeatable, sql

# A damaged b-tree can make a loop over its pages endless.
pytestmark = pytest.mark.timeout(120)


class Sample:
    def __init__(self, folder):
        self.path, self.damaged = folder / "sound.db", folder / "damaged.db"
        rng, self.ids = random.Random(0), []
        with self.open(self.path) as store:
            for name in ("a", "b", "c"):
                store.messages.append(name, "user", f"hello {name}", key="k", meta={"n": 1})
                store.outputs.record(name, rng.randbytes(40_000), tool="t")
                store.submissions.admit(name, "go", attachments=[Attachment(rng.randbytes(99))])
                writer = store.streams.start(name)
                writer.append(f"chunk of {name}" * 20)
                writer.flush()
                self.ids.append(writer.id)
            store.submissions.claim("worker").complete()
            self.seal = store.audit.verify().seal
            self.answers = [question(store) for question in self.questions()]
        self.data = self.path.read_bytes()
        ((self.page,),) = sql(self.path, "PRAGMA page_size")

    def open(self, path):
        return Store(path, clock=Clock(), scheduler=False)

    def questions(self):
        for name, id in zip("abc", self.ids, strict=True):
            yield lambda store, name=name: store.conversations.timeline(name, full=True)
            yield lambda store, name=name: list(store.audit.replay(name))
            yield lambda store, id=id: (store.streams.get(id), list(store.streams.read(id)))
        yield lambda store: (store.submissions.runnable(), store.conversations.list())
        yield lambda store: (store.next_due(), store.stats().values, store.stats().value_bytes)

    def fate(self, data):
        """What a user makes of a file with these bytes. Any error but ours is raised."""
        for old in self.damaged.parent.glob("damaged.db*"):
            old.unlink()
        self.damaged.write_bytes(data)
        try:
            store = self.open(self.damaged)
        except EbbstoreError:
            return "refused"
        with closing(store):
            answers = [_ask(store, question) for question in self.questions()]
            if not store.audit.verify(self.seal).ok:
                return "found"
            return "harmless" if answers == self.answers else "unnoticed"

    def flipped(self, offset, bit=0):
        data = bytearray(self.data)
        data[offset] ^= 1 << bit
        return data


def _ask(store, question):
    try:
        return question(store)
    except EbbstoreError as error:
        return error


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    with repeatable():
        return Sample(tmp_path_factory.mktemp("damage"))


def test_a_truncated_file_is_never_taken_for_a_sound_store(sample):
    size = len(sample.data)
    cuts = [
        1,
        50,
        100,
        sample.page - 1,
        *range(sample.page, size, 5 * sample.page),
        size - sample.page,
        size - 2000,
    ]
    assert {sample.fate(sample.data[:cut]) for cut in cuts} <= {"refused", "found"}


def test_a_truncated_file_is_called_damaged_and_left_as_it_is(sample, tmp_path):
    path, half = tmp_path / "half.db", sample.data[: len(sample.data) // 2]
    path.write_bytes(half)
    with pytest.raises(StoreCorrupt, match="Restore a backup"):
        Store(path)
    assert path.read_bytes() == half


def flips(sample, per_page, seed=0):
    """Unused space is zeros, and one page of a value is like another, so aim at the rest."""
    rng = random.Random(seed)
    for start in range(0, len(sample.data), sample.page):
        used = [n for n in range(start, start + sample.page) if sample.data[n]]
        for offset in rng.sample(
            used, min(len(used), 1 if len(used) > 0.98 * sample.page else per_page)
        ):
            yield offset, rng.randrange(8)


def test_a_flipped_bit_changes_no_answer_or_is_found(sample):
    fates = {flip: sample.fate(sample.flipped(*flip)) for flip in flips(sample, 4)}
    assert [flip for flip, fate in fates.items() if fate == "unnoticed"] == []
    assert "found" in fates.values()


@pytest.mark.parametrize(
    "index", ["sqlite_autoindex_pages_1", "aggregates_by_id", "sqlite_autoindex_segments_1"]
)
def test_verify_finds_a_damaged_index(sample, index):
    ((page,),) = sql(sample.path, "SELECT rootpage FROM sqlite_master WHERE name = ?", index)
    cell_count = (page - 1) * sample.page + 4
    data = bytearray(sample.data)
    data[cell_count] -= 1
    assert sample.fate(data) == "found"


@pytest.mark.parametrize(
    ("text", "bit"),
    [
        (b"retracted INTEGER", 4),
        (b"blobs_by_source", 7),
        (b"event_count INTEGER", 4),
        (b"wrapped BLOB", 4),
    ],
)
def test_a_flipped_bit_in_a_name_is_found_and_gives_only_errors_of_ours(sample, text, bit):
    data = sample.data.replace(text, bytes([text[0] ^ 1 << bit]) + text[1:], 1 if bit == 7 else -1)
    fate = sample.fate(data)
    assert fate in ("refused", "found")
    if fate == "found":
        with sample.open(sample.damaged) as store:
            assert [_ask(store, question) for question in sample.questions()] != sample.answers


@pytest.mark.parametrize(
    "tree",
    ["events", "pages", "conversations", "segments", "sqlite_autoindex_segments_1", "streams"],
)
def test_no_flip_at_a_pages_edges_makes_a_read_hang_or_raise_a_foreign_error(sample, tree):
    ((page,),) = sql(sample.path, "SELECT rootpage FROM sqlite_master WHERE name = ?", tree)
    start, end = (page - 1) * sample.page, page * sample.page
    edges = [*range(start, start + 14), *range(end - 6, end)]  # the header and the first cell
    fates = {sample.fate(sample.flipped(offset, bit)) for offset in edges for bit in (0, 2, 5)}
    assert "found" in fates
    assert "unnoticed" not in fates


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE segments SET data = zeroblob(length(data))",
        "UPDATE pages SET nonce = zeroblob(12)",
    ],
)
def test_reading_a_damaged_stream_says_that_it_is_damaged(tmp_path, change):
    with Store(tmp_path / "s.db", scheduler=False) as store:
        writer = store.streams.start("c")
        writer.append("chunk" * 100)
        writer.flush()
        sql(tmp_path / "s.db", change)
        with pytest.raises(EbbstoreError, match="damaged"):
            list(store.streams.read(writer.id))


def test_a_cell_that_claims_a_vast_length_is_damage(sample):
    ((page,),) = sql(sample.path, "SELECT rootpage FROM sqlite_master WHERE name = 'segments'")
    start, data = (page - 1) * sample.page, bytearray(sample.data)
    cell = start + int.from_bytes(data[start + 8 : start + 10])
    # SQLite's own check then fails with "string or blob too big", and does not call it corrupt.
    data[cell : cell + 24] = bytes.fromhex("c7f6b494afb8b080833c158a0ae13efb89c5c4e403890649")
    assert sample.fate(data) == "found"


def test_verify_finds_a_damaged_chunk(sample):
    ((stored,),) = sql(sample.path, "SELECT data FROM segments LIMIT 1")
    assert sample.fate(sample.flipped(sample.data.index(stored) + len(stored) // 2)) == "found"


def test_a_flipped_bit_in_a_value_is_an_error_for_that_value_alone(sample):
    ((stored,),) = sql(sample.path, "SELECT data FROM parts ORDER BY rowid LIMIT 1")
    assert sample.fate(sample.flipped(sample.data.index(stored[9000:9016]))) == "found"
    with sample.open(sample.damaged) as store:
        with pytest.raises(EbbstoreError, match="damaged"):
            store.conversations.timeline("a", full=True)
        assert store.conversations.timeline("b", full=True) == sample.answers[3]


def test_a_torn_write_ahead_log_loses_only_whole_commits_and_a_seal_shows_it(tmp_path):
    path, copy = tmp_path / "live.db", tmp_path / "torn.db"
    with Store(path, scheduler=False) as store:
        for number in range(5):
            store.messages.append("c", "user", str(number))
        seal = store.audit.verify().seal
        copy.write_bytes(path.read_bytes())
        (tmp_path / "torn.db-wal").write_bytes((tmp_path / "live.db-wal").read_bytes()[:-100])
    with Store(copy, scheduler=False) as store:
        assert [entry.value for entry in store.conversations.timeline("c")] == list("0123")
        assert store.audit.verify().ok
        assert [problem.kind for problem in store.audit.verify(seal).problems] == ["seal"]
