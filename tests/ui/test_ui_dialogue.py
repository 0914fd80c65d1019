"""A transcript reads as a dialogue."""

import base64

import pytest

from tests.runs.support import start
from tests.support import noise
from tests.ui.scene import GIF, populate, shows

CONTRASTS = """() => {
    const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
    const light = (...layers) => {
        for (pen.fillStyle of layers) pen.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
            .map((c) => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const states = ["", "running", "waiting", "held", "expired", "completed", "failed"];
    return ["body", "section"].flatMap((place) => states.map((state) => {
        const tag = document.querySelector(".tag").cloneNode(), on = document.querySelector(place);
        tag.id = "", tag.dataset.state = state;
        const { color, backgroundColor } = getComputedStyle(on.appendChild(tag));
        const ratio = light(color) / light(getComputedStyle(on).backgroundColor, backgroundColor);
        return Math.max(ratio, 1 / ratio);
    }));
}"""


def test_the_user_and_the_assistant_are_shown_whole(tab, ui, store):
    question, answer = f"Why {noise(3000)}?", f"Because {noise(40_000)}."
    store.submissions.admit("chat", question)
    with store.submissions.claim("worker").stream() as writer:
        writer.append(answer)
    tab.goto(ui.url("conversation", name="chat"))
    assert tab.locator("summary > b").all_inner_texts() == ["user", "assistant"]
    assert question in tab.inner_text("main") and answer in tab.inner_text("main")


def test_rows_stay_open_after_back(tab, ui, store):
    outputs = [store.outputs.record("chat", f"{noise(6000)} end {n}", tool="t") for n in range(40)]
    tab.goto(ui.url("conversation", name="chat"))
    tab.click("#entry-30 summary")
    view = tab.locator("#entry-30 a:text('View')")
    view.scroll_into_view_if_needed()
    place = view.bounding_box()
    view.click()
    shows(tab, "#text", "end 29")
    tab.go_back()
    shows(tab, "#status", "Up to date")
    assert tab.locator("details[open]").count() == 1 and view.bounding_box() == place
    assert tab.inner_text("#entry-30 .words") == store.values.read(outputs[29].ref)


def test_thinking_and_text_blocks_are_words(tab, ui, store):
    thought = f'First "look".\n{noise(5000)} Then answer.'
    block = {"type": "thinking", "thinking": thought, "signature": "c2ln"}
    store.messages.append("chat", "assistant", [block, {"type": "text", "text": "So."}])
    blocks = [{"type": "text", "text": 'One "line".\nTwo.'}, {"type": "text", "text": "Three."}]
    store.messages.append("chat", "assistant", {"role": "assistant", "content": blocks})
    store.outputs.record("chat", blocks, tool="Agent")
    tab.goto(ui.url("conversation", name="chat"))
    assert tab.is_visible(".words:text('So.')") and thought not in tab.inner_text("main")
    for number in (1, 3):
        tab.click(f"#entry-{number} summary")
    said = tab.inner_text("main")
    assert thought in said and said.count('One "line".\nTwo.\n\nThree.') == 2 and "{" not in said


@pytest.mark.parametrize("padding", [0, 200_000])
def test_an_image_in_a_result_is_a_picture(tab, ui, store, padding):
    data = base64.b64encode(GIF + bytes(padding)).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": data}}
    result = store.outputs.record("chat", [{"type": "text", "text": "Seen."}, image], tool="look")
    tab.goto(ui.url("conversation", name="chat"))
    tab.click("#entry-1 summary")
    for link in (None, ui.url("value", id=result.ref.id)):
        if link:
            tab.goto(link)
        said = tab.inner_text("main")
        assert "Seen." in said and data[:20] not in said and data[-20:] not in said
        picture = tab.locator("main img")
        assert picture.evaluate("(image) => image.decode().then(() => image.naturalWidth)") == 1
    assert ui.get("picture", id=result.ref.id, part=1).status == 404


def test_parallel_calls_are_paired_with_their_results(tab, ui, store):
    attempt = start(store)

    def call(id):
        return {"type": "tool_use", "id": id, "name": "read", "input": {"path": id}}

    for id in "ab":
        attempt.append("assistant", call(id))
    for id in "ba":
        attempt.record(f"text of {id}", tool="read", meta={"call_id": id})
    attempt.append("assistant", [call("c"), call("d")])
    for id in "dc":
        attempt.record(f"text of {id}", tool="read", meta={"call_id": id})
    tab.goto(ui.url("conversation", name="chat"))
    assert [each.strip() for each in tab.locator(".said").all_inner_texts()[1:]] == [
        *('read(path="a")', "text of a", 'read(path="b")', "text of b"),
        'read(path="c") read(path="d")',
        *('read(path="d"): text of d', 'read(path="c"): text of c'),
    ]


def test_what_is_past_its_deadline_has_one_count_before_a_tick(tab, ui, store, clock):
    clock.advance(days=-8)
    for size in (40_000, 41_000):
        store.outputs.record("chat", noise(size), tool="read")
    tab.goto(ui.url("verify"))
    tab.click("button")
    shows(tab, "#expiry", "Already expired: 79.1 KiB in 2 values")
    assert "2 intact, 0 removed by the tick" in tab.inner_text("#verification")
    assert "expired" not in tab.inner_text("#verification")


@pytest.mark.sqlite_only
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_tag_has_enough_contrast(tab, ui, store, clock, scheme):
    populate(store, clock)
    tab.emulate_media(color_scheme=scheme)
    tab.goto(ui.link)
    assert min(tab.evaluate(CONTRASTS)) >= 4.5
