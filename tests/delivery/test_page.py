"""`flipdial serve`, in headless Chromium and over HTTP."""

import os
import re
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from samples import HOSTILE, SAVED
from test_saved_models import SCENE
from watching import Watched, flipdial

from flipdial import load
from flipdial.limits import UPLOAD_BYTES

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
BACKGROUND = "what color is the background"
expect.set_options(timeout=60_000)


@contextmanager
def served(variant, folder, **variables):
    (cwd := folder / "cwd").mkdir(), (temporary := folder / "tmp").mkdir()
    server = Watched("serve", SAVED / variant, "--port", 0, cwd=cwd, variables=variables | {"TMPDIR": str(temporary)})
    try:
        server.watch(until=lambda: "Serving" in server.log.read_text())
        yield re.search(r"http://127\.0\.0\.1:\d+", server.log.read_text())[0]
    finally:
        server.interrupt()
    assert (server.process.returncode, server.alive(), server.addresses) == (0, [], {"127.0.0.1"})
    assert not list(cwd.iterdir()) and not list(temporary.glob("flipdial-*"))


@pytest.fixture(scope="module")
def model():
    (model := load(SAVED / "transformer")).features([SCENE.draw()])  # fetches the encoder, which the server may not
    return model


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    with served("transformer", tmp_path_factory.mktemp("server")) as url:
        yield url


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    SCENE.draw().save(path := tmp_path_factory.mktemp("photos") / "my photo.png")
    return path


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"), args=QUIET
        )


@pytest.fixture
def visit(browser, url):
    pages, fetched = [], []

    def visit(photo=None):
        pages.append(page := browser.new_page())
        page.on("request", lambda request: fetched.append(request.url))
        page.on("dialog", lambda dialog: fetched.append("alert://ran"))
        page.goto(url)
        if photo:
            page.locator("#photo input[type=file]").set_input_files(photo)
            expect(page.locator("#photo img")).to_be_visible()
        return page

    yield visit
    for page in pages:
        page.close()
    assert {urlsplit(each).hostname for each in fetched} <= {"127.0.0.1", None}


def say(page, label, text):
    (box := page.get_by_label(label, exact=True)).fill(text)
    box.press("Enter")


def call(client, name, *data):
    started = client.post(f"/gradio_api/call/{name}", json={"data": data})
    return client.get(f"/gradio_api/call/{name}/{started.json()['event_id']}").text


def test_two_visitors_chat_apart_and_their_text_stays_text(visit, photo, model):
    one, other = visit(photo), visit()
    one.get_by_label("number input for Sampled answers").fill("3")
    say(one, "Your question", BACKGROUND)
    expect(one.locator("#answers .answer")).to_contain_text(model.answer(photo, BACKGROUND))
    expect(one.locator("#answers small")).to_have_count(3)
    say(other, "Your question", typed := f"{HOSTILE} <img src=x onerror=alert(1)> **a** $$b$$ ${{7*7}}")
    expect(other.locator("#answers .question")).to_have_text([typed])
    say(one, "Your question", "is there a star")
    expect(one.locator("#answers .question")).to_have_text([BACKGROUND, "is there a star"])
    one.get_by_role("button", name="Start again").click()
    expect(one.locator("#answers .question")).to_have_count(0)


def test_the_model_asks_and_imagines(visit, photo):
    page = visit(photo)
    page.get_by_role("tab", name="It asks").click()
    page.get_by_role("button", name="Let it ask").click()
    expect(page.locator("#questions .question")).to_have_count(1)
    say(page, "Your answer", "No!")
    expect(page.locator("#questions .question")).to_have_count(2)
    expect(page.locator("#questions .answer")).to_have_text(["No!"])
    page.get_by_role("tab", name="It imagines").click()
    page.get_by_role("button", name="Imagine a dialogue").click()
    expect(page.locator("#imagined .answer")).to_have_count(10)


def test_the_games_belief_is_shown_after_each_answer(visit):
    page = visit()
    page.get_by_role("tab", name="Guessing game").click()
    expect(page.locator("#pool figcaption")).to_have_text(["4%"] * 24)
    page.get_by_role("button", name="New game").click()
    expect(page.locator("#game .question")).to_have_count(1)
    say(page, "Your answer about it", "the background is white")
    expect(page.locator("#game .question")).to_have_count(2)
    assert len(set(page.locator("#pool figcaption").all_inner_texts())) > 1


def test_the_api_has_the_same_functions(url, photo, model):
    from gradio_client import Client, handle_file
    from gradio_client.exceptions import AppError

    client = Client(url, verbose=False, analytics_enabled=False)
    answered = client.predict(handle_file(photo), BACKGROUND, "", [], 2, api_name="/answer")
    assert (answered["answer"], len(answered["samples"])) == (model.answer(photo, BACKGROUND), 2)
    assert client.predict(handle_file(photo), "", [answered], 7, api_name="/ask") == model.ask(
        photo, "", [(BACKGROUND, answered["answer"])], 7
    )
    assert len(client.predict(handle_file(photo), api_name="/imagine")["dialog"]) == 10
    assert sum(client.predict([answered], api_name="/guess")["belief"]) == pytest.approx(1)
    with pytest.raises(AppError, match=r"^cannot be read as an image"):
        client.predict(handle_file(__file__), BACKGROUND, api_name="/answer")
    with pytest.raises(AppError, match="1 to 100 rounds"):
        client.predict([answered] * 100, api_name="/guess")


def test_it_reads_no_other_file_and_refuses_what_is_too_large(url, photo):
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        for path in (photo, SAVED / "transformer" / "model.json"):
            assert client.get(f"/gradio_api/file={path}").status_code == 403
        for more in ({"meta": {"_type": "gradio.FileData"}}, {}, {"meta": {}, "is_stream": True}):
            assert "event: error" in call(client, "answer", {"path": str(photo), **more}, BACKGROUND, "", [], 0)
        address = {"path": f"{url}/favicon.ico", "meta": {"_type": "gradio.FileData"}}
        assert "not its address" in call(client, "imagine", address, "", 0)
        assert client.post("/gradio_api/upload", files={"files": bytes(UPLOAD_BYTES + 1)}).status_code == 413
        assert client.post("/gradio_api/call/guess", content=iter([b"{}"])).status_code == 413
        assert client.get("/", headers={"Host": "another.test"}).status_code == 400


def test_beyond_loopback_it_needs_a_password_and_then_asks_for_it(model, tmp_path):
    refused = flipdial(
        "serve", SAVED / "a", "--host", "0.0.0.0", cwd=tmp_path, status=2, variables={"FLIPDIAL_PASSWORD": ""}
    )
    assert "Set FLIPDIAL_PASSWORD" in refused.stderr
    with (
        served("a", tmp_path, FLIPDIAL_PASSWORD="sésame") as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        assert client.post("/login", data={"username": "me", "password": "wrong"}).is_error
        for path in ("call/answer", "upload", "run/answer", "queue/join"):
            assert client.post(f"/gradio_api/{path}", json={"data": []}).status_code == 401
        assert client.post("/login", data={"username": "me", "password": "sésame"}).is_success
        assert "add a photo first" in call(client, "answer", None, BACKGROUND, "", [], 0)
