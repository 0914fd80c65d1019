"""What must hold of the files that a cut leaves."""

from datetime import datetime

from ebbstore import Attachment, Store, WrongKey
from tests.faults.power.contents import contents
from tests.support import Clock, drain, sql


def check(root, files, acknowledged, under_way, read_first):
    """`acknowledged` is the last mark before the cut, and `under_way` is the next."""
    for gone in map(bytes.fromhex, acknowledged["gone"]):
        holders = [path for path, file in files.items() if gone in (file.data or b"")]
        assert not holders, f"what was destroyed is back in {holders}"
    for name, after in under_way["stores"].items():
        path, clock = root / name, Clock(datetime.fromisoformat(under_way["now"]))
        if before := acknowledged["stores"].get(name):
            assert path.exists(), f"{name} is lost"
            _check_store(path, before, after, clock, read_first)
        elif path.name == "store.db":  # a creation can begin again
            _check_store(path, {**after, "seal": None, "contents": {}}, after, clock)
        elif path.exists():  # a copy is whole or absent
            _check_store(path, after, after, clock, read_first)
    assert not [*root.glob(".*/copy")], "an erasure left the draft of a backup"


def _check_store(path, before, after, clock, read_first=False):
    options = {"values": after["values"], "clock": clock, "scheduler": False}
    if read_first:
        with _open(path, before, after, read_only=True, **options)[1] as store:
            _check_contents(store, before, after)
    key, store = _open(path, before, after, **options)
    with store:
        _check_contents(store, before, after)
        if after["stale"] and key == after["key"]:
            drain(store)
            nonces = {nonce for (nonce,) in sql(path, "SELECT hex(nonce) FROM pages")}
            assert nonces.isdisjoint(after["stale"]), "a key was not rotated"
        if not before["adopted"]:  # the call did not return, so its operator makes it again
            store.adopt()
        _check_goes_on(store, clock)


def _open(path, before, after, **options):
    """Exactly one key opens it: the acknowledged one, or that of a rekey under way."""
    stores = []
    for key in {before["key"], after["key"], None}:
        try:
            stores.append((key, Store(path, key=key and bytes.fromhex(key), **options)))
        except WrongKey:
            continue
    assert [key for key, _ in stores] in ([before["key"]], [after["key"]]), "the key changed"
    return stores[0]


def _check_contents(store, before, after):
    problems = store.audit.verify(before["seal"]).problems
    assert not problems, f"it does not verify: {problems[0].detail}"
    found, old, new = contents(store), before["contents"], after["contents"]
    for name in {*found, *old, *new}:
        allowed = old.get(name), new.get(name)
        assert found.get(name) in allowed, f"{name} holds {found.get(name)}, not one of {allowed}"


def _check_goes_on(store, clock):
    """It takes writes, is still the original of its bucket, and clears what the cut left."""
    store.submissions.admit("later", "go", attachments=[Attachment(b"later")])
    assert not (pending := store.conversations.erase("later").pending), pending
    clock.advance(hours=2)
    drain(store)
    stats = store.stats()
    assert (stats.unready, stats.spooled_bytes, stats.pending_bytes) == (0, 0, 0), stats
    assert not (problems := store.audit.verify().problems), problems[0].detail
