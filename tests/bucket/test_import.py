"""An export's turns in a store that has a bucket."""

from ebbstore import Attachment, Store
from ebbstore.cli import main
from ebbstore.importers import import_file


def test_an_imported_turn_is_settled_and_has_its_attachments(store, tmp_path):
    files = [Attachment(bytes([n]) * 100_000, name=str(n)) for n in range(3)]
    with Store(source := tmp_path / "source.db") as old:
        old.submissions.admit("chat", "go", attachments=files)
        attempt = old.submissions.claim("worker")
        (stream := attempt.stream()).emit("reasoning", "hm " * 10_000)
        stream.append("word " * 10_000)
        attempt.complete()
    assert main(["export", str(source), "chat", "-o", str(tmp_path / "chat.jsonl")]) == 0
    import_file(store, tmp_path / "chat.jsonl")
    store.tick()
    (turn,) = store.submissions.list()
    assert turn.state == "completed" and store.submissions.claim("worker") is None
    assert [store.values.read(ref) for ref in turn.attachments] == [each.data for each in files]
    ((_, parts),) = store.streams.parts([turn.stream_id])
    assert [part.data for part in parts] == ["hm " * 10_000, "word " * 10_000]
    assert store.audit.verify().ok
