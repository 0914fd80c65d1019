"""The quickstart's backend and page, used as its last section says."""

from tests.browser import launched
from tests.servers import free_port
from tests.test_docs import examples
from tests.web.serving import serving


def test_the_quickstart_gets_an_approval_across_a_restart_and_a_refresh(tmp_path):
    (tmp_path / "app.py").write_text("\n".join(examples("quickstart.md")))
    port = free_port()
    command = ["-m", "uvicorn", "app:app", "--port", port]
    with launched() as browser:
        page = browser.new_page()
        page.set_default_timeout(120_000)
        with serving(*command, cwd=tmp_path) as server:
            page.goto(f"http://127.0.0.1:{port}")
            page.click("#send")
            page.wait_for_selector("#approve")
            assert page.text_content("#answer") == "I need approval for that."
            server.terminate()
            server.wait(120)
        with serving(*command, cwd=tmp_path):
            page.reload()
            page.click("#approve")
            page.wait_for_selector("#answer:has-text('refunded.')")
            answer = page.text_content("#answer")
            assert answer == "I need approval for that.\n\nOrder 7 is refunded."
            page.wait_for_selector("#approve", state="hidden")


def test_a_second_send_before_approve_replaces_the_waiting_answer(tmp_path):
    (tmp_path / "app.py").write_text("\n".join(examples("quickstart.md")))
    url = f"http://127.0.0.1:{(port := free_port())}"

    def send():
        with page.expect_navigation():
            page.click("#send")
        page.wait_for_selector("#approve")
        assert page.text_content("#answer") == "I need approval for that."
        return page.url

    with launched() as browser, serving("-m", "uvicorn", "app:app", "--port", port, cwd=tmp_path):
        page = browser.new_page()
        page.goto(url)
        first = send()
        send()
        repeated = {"text": "Hello", "key": "k"}
        id = page.request.post(f"{url}/chats/chat-1", data=repeated).json()
        page.goto(url)  # a new tab knows nothing of the answer that it replaces
        send()
        assert page.request.post(f"{url}/chats/chat-1", data=repeated).json() == id
        page.click("#approve")
        page.wait_for_selector("#answer:has-text('Order 7 is refunded.')")

        page.goto(first)
        page.wait_for_selector("#outcome:has-text('aborted')")
        assert page.is_hidden("#approve")
