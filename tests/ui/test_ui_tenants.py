"""What the ui says of limits, schedules and usage, and its search for a text."""

TAG = "<b>x</b>"


def test_the_limits_the_schedules_and_the_usage_are_shown(store, ui):
    store.conversations.update("chat", owner="ann")
    store.submissions.admit("chat", "go"), store.submissions.admit("other", "go")
    store.submissions.claim("worker").count(TAG, input_tokens=1200, output_tokens=3)
    store.queues.set("default", concurrency=1)
    store.schedules.set(TAG, "chat", "go", cron="0 9 * * *", tz="Asia/Tokyo")
    html = ui.get().text + ui.get("usage").text
    for said in "1 at once", "held back by its concurrency limit", "Asia/Tokyo", "1,200 tokens in":
        assert said in html
    assert TAG not in html
    assert "1,200 tokens in" in ui.get("usage", owner="ann").text
    assert "tokens" not in ui.get("usage", owner="bob").text


def test_a_conversation_is_found_by_its_text(store, ui):
    store.messages.append("first", "user", f"Where is my {TAG} Parcel?")
    store.messages.append("second", "user", "Hello")
    html = ui.get("conversations", q="parcel", said=1).text
    assert "Parcel?" in html and ">first<" in html and "second" not in html and TAG not in html
    assert "Nobody has said that" in ui.get("conversations", q="letter", said=1).text
    store.conversations.update("first", owner="ann %")
    for within, is_found in ("ann%20%25", True), ("bob", False):
        html = ui.get("conversations", q="parcel", said=1, within=within).text
        assert ("Parcel?" in html) == is_found
