import io
import os

import pytest
import zstandard

from ebbstore import EbbstoreError, StoreCorrupt, ValueCorrupt
from tests.harness.internals import checksum
from tests.support import drain, noise, raw, sql
from tests.values.uploads import MIB, PART, sidecars

PLACE = "blob = ? AND number = ?"
VALUES = {
    "one compressed part": lambda: noise(40_000).encode(),
    "one plain part": lambda: os.urandom(40_000),
    "compressed parts": lambda: noise(2 * PART + 99).encode(),
    "plain parts": lambda: os.urandom(3 * PART),
}


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def rewrite(column, change):
    def damage(run, place, other):
        ((old,),) = run(f"SELECT {column} FROM parts WHERE {PLACE}", *place)
        run(f"UPDATE parts SET {column} = ? WHERE {PLACE}", change(bytes(old)), *place)

    return damage


def rewrite_key(change):
    def damage(run, place, other):
        ((old,),) = run("SELECT wrapped FROM blobs WHERE id = ?", place[0])
        run("UPDATE blobs SET wrapped = ? WHERE id = ?", change(bytes(old)), place[0])

    return damage


def take_another_values_part(run, place, other):
    (part,) = run(f"SELECT checksum, data FROM parts WHERE {PLACE}", other, place[1])
    run(f"UPDATE parts SET checksum = ?, data = ? WHERE {PLACE}", *part, *place)


def put_a_sound_frame_of_another_size(run, place, other):
    data = zstandard.compress(bytes(MIB))
    part = (checksum(*place, data), data)
    run(f"UPDATE parts SET checksum = ?, data = ? WHERE {PLACE}", *part, *place)


def point_at_another_values_blob(run, place, other):
    ((fingerprint,),) = run("SELECT fingerprint FROM blobs WHERE id = ?", place[0])
    run("DELETE FROM blobs WHERE id = ?", place[0])
    run("UPDATE blobs SET fingerprint = ? WHERE id = ?", fingerprint, other)


DAMAGE = {
    "a flipped bit": rewrite("data", flip),
    "a part cut short": rewrite("data", lambda data: data[:-1]),
    "a part grown longer": rewrite("data", lambda data: data + b"\0"),
    "an emptied part": rewrite("data", lambda data: b""),
    "a zeroed part": rewrite("data", lambda data: bytes(len(data))),
    "a flipped checksum": rewrite("checksum", flip),
    "a flipped key": rewrite_key(flip),
    "a key cut short": rewrite_key(lambda key: key[:5]),
    "no key": rewrite_key(lambda key: None),
    "a lost part": lambda run, place, _: run(f"DELETE FROM parts WHERE {PLACE}", *place),
    "no parts": lambda run, place, _: run("DELETE FROM parts WHERE blob = ?", place[0]),
    "no blob": lambda run, place, _: run("DELETE FROM blobs WHERE id = ?", place[0]),
    "another value's part": take_another_values_part,
    "a frame of another size": put_a_sound_frame_of_another_size,
    "another value's blob": point_at_another_values_blob,
}


def write(store, run, conversation, value):
    """The ref, and the id of its blob."""
    before = set(run("SELECT id FROM blobs"))
    ref = store.outputs.record(conversation, value, tool="read").ref
    ((blob,),) = set(run("SELECT id FROM blobs")) - before
    return ref, blob


def require_corrupt(store, conversation, ref):
    for read in (
        lambda: store.values.read(ref),
        lambda: store.values.open(ref).read(),
        lambda: store.conversations.timeline(conversation, full=True),
    ):
        with pytest.raises(ValueCorrupt, match=ref.id):
            read()
    assert store.conversations.timeline(conversation)[0].ref == ref


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_sidecar_raises_on_every_way_of_reading_it(store, url, damage):
    with raw(url) as run:
        for name, make in VALUES.items():
            ref, blob = write(store, run, name, make())
            _, other = write(store, run, "other", make())
            DAMAGE[damage](run, (blob, ref.size // PART // 2), other)
            require_corrupt(store, name, ref)


def test_parts_in_the_wrong_order_are_noticed(store, url):
    ref = store.outputs.record("chat", os.urandom(2 * PART), tool="read").ref
    sql(url, "UPDATE parts SET number = number + 2")
    sql(url, "UPDATE parts SET number = 3 - number")
    require_corrupt(store, "chat", ref)


def test_a_lost_last_part_is_not_taken_for_the_end_of_the_file(store, url):
    ref = store.outputs.record("chat", os.urandom(2 * PART + 1), tool="read").ref
    sql(url, "DELETE FROM parts WHERE number = 2")
    require_corrupt(store, "chat", ref)


@pytest.mark.sqlite_only
@pytest.mark.parametrize("change", ["data = 'text'", "data = 7", "checksum = 7", "number = 'x'"])
def test_a_column_of_the_wrong_type_is_damage_too(store, url, change):
    ref = store.outputs.record("chat", noise(40_000), tool="read").ref
    sql(url, f"UPDATE parts SET {change}")
    require_corrupt(store, "chat", ref)


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("value", "table", "error"),
    [(os.urandom(40_000), "parts", ValueCorrupt), ("in the event", "pages", StoreCorrupt)],
    ids=["sidecar", "event"],
)
def test_a_bit_flipped_in_the_file_itself_is_noticed(open_store, url, value, table, error):
    with open_store() as store:
        ref = store.outputs.record("chat", value, tool="read").ref
    piece = sql(url, f"SELECT data FROM {table}")[0][0][-32:]
    with open(url, "r+b") as file:
        file.seek(file.read().index(piece))
        file.write(flip(piece))
    store = open_store()
    with pytest.raises(error):
        store.values.read(ref)
    with pytest.raises(EbbstoreError, match="damaged"):
        store.conversations.timeline("chat", full=True)


def test_the_sound_parts_of_a_damaged_value_can_still_be_read(store, url):
    value = os.urandom(3 * PART)
    file = store.values.open(store.outputs.record("chat", value, tool="read").ref)
    sql(url, "DELETE FROM parts WHERE number = 1")
    for start in (0, 2 * PART):
        file.seek(start)
        assert file.read(1000) == value[start : start + 1000]


def test_a_damaged_value_still_expires(store, url, clock):
    store.outputs.record("chat", os.urandom(3 * PART), tool="read")
    sql(url, "DELETE FROM parts WHERE number = 1")
    clock.advance(days=8)
    assert (drain(store), sidecars(url)) == ((1, 0), (0, 0))


@pytest.mark.parametrize("size", [40_000, 3 * MIB])
@pytest.mark.parametrize("damage", ["a flipped bit", "a flipped key"])
def test_a_new_write_replaces_a_damaged_sidecar_rather_than_share_it(store, url, size, damage):
    for source in (bytes, io.BytesIO):
        value = os.urandom(size)
        with raw(url) as run:
            old, blob = write(store, run, "old", value)
            DAMAGE[damage](run, (blob, 0), None)
        new = store.outputs.record("new", source(value), tool="read")
        assert store.values.read(new.ref) == store.values.read(old) == value


@pytest.mark.sqlite_only
def test_a_part_without_its_key_never_passes_for_plain_bytes(store, url):
    """Among these is one that would be as long as the value, once compressed and sealed."""
    data = os.urandom(1000)
    refs = [store.messages.append("chat", "user", data + bytes(n)).ref for n in range(20, 80)]
    sql(url, "UPDATE blobs SET wrapped = NULL")
    for ref in refs:
        with pytest.raises(ValueCorrupt, match="its key"):
            store.values.read(ref)
