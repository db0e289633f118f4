"""The playground, in headless Chromium."""

import json
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright
from server.running import CLIP, ENVIRONMENT, KEY, PHOTO, Server
from support import assert_close

CHROMIUM = shutil.which("chromium")
MARKUP = """<img src=x onerror="document.title='run'"> '$(touch run)' `touch run` \\ é"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        yield page
        assert errors == []


def ask(page):
    with page.expect_response("**/v1/systemone") as event:
        page.get_by_role("button", name="Ask").click()
    expect(page.locator("#request")).to_have_attribute("aria-busy", "false")
    return event.value.json()


def add(page, kind, **fields):
    page.get_by_role("button", name=f"+ {kind}").click()
    for name, value in fields.items():
        page.locator(".question").last.locator(f"[name={name}]").fill(value)


def drop(page, name, kind, content):
    script = """([name, type, bytes]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name, { type }));
        document.getElementById("drop").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    page.evaluate(script, [name, kind, list(content)])


def drawn_box(page):
    """The box as it is on screen, in fractions of the picture under it."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    box, frame = page.locator(".box").first.bounding_box(), page.locator(".frame > :first-child").bounding_box()
    if box is None:
        return None
    top, left = (box["y"] - frame["y"]) / frame["height"], (box["x"] - frame["x"]) / frame["width"]
    return {
        "top": top,
        "bottom": top + box["height"] / frame["height"],
        "left": left,
        "right": left + box["width"] / frame["width"],
    }


def test_bars_show_the_probabilities(page, server):
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text("once")
    answers = ask(page)["answers"]
    assert [answer["type"] for answer in answers.values()] == ["choice", "noul", "score"]
    shares = [
        *sorted(answers["team"]["probabilities"].values(), reverse=True),
        *(answers["angry"]["noul"], 1 - answers["angry"]["noul"]),
        *answers["urgency"]["probabilities"].values(),
    ]
    expect(page.locator(".share")).to_have_text([f"{share:.1%}" for share in shares])
    widths = page.locator(".meter").evaluate_all("(all) => all.map((m) => m.firstChild.offsetWidth / m.offsetWidth)")
    assert_close(widths, shares, 0.01)


def test_a_box_lies_on_the_dropped_picture(page, server):
    page.goto(server.url)
    drop(page, "photo.png", "image/png", PHOTO)
    add(page, "box", id="cat", instructions="The cat")
    answer = ask(page)["answers"]["cat"]
    assert_close(drawn_box(page), answer["box"], 0.002)
    page.get_by_label("Remove the file").click()
    ask(page)
    expect(page.get_by_role("alert")).to_contain_text("a box needs an image")


def test_a_track_follows_the_playing_clip(page, server):
    track = [
        {
            "time": time,
            "visible": visible,
            "confidence": 1.0,
            "box": {"top": 0.2, "bottom": 0.6, "left": left, "right": 0.9},
        }
        for time, visible, left in ((0.25, 0.9, 0.1), (1.25, 0.9, 0.5), (2.25, 0.1, 0.7))
    ]
    page.goto(server.url)
    page.locator("#file").set_input_files({"name": "clip.webm", "mimeType": "video/webm", "buffer": CLIP})
    add(page, "track", id="cat", instructions="The cat")
    add(page, "box", id="dog", instructions="The dog", at="1")
    response = ask(page)
    expect(page.locator(".timeline button")).to_have_count(len(response["answers"]["cat"]["track"]))
    expect(page.get_by_role("button", name=f"Show {response['answers']['dog']['time']:.2f} s")).to_be_visible()

    response["answers"]["cat"]["track"] = track  # random weights give a track that hardly moves
    page.route("**/v1/systemone", lambda route: route.fulfill(json=response))
    ask(page)
    expect(page.locator("video")).to_have_js_property("paused", False)
    page.locator(".timeline button").nth(1).click()
    assert_close(drawn_box(page), track[1]["box"], 0.002)
    page.locator("video").evaluate("(video) => video.currentTime = 0.75")
    assert_close(drawn_box(page), track[0]["box"] | {"left": 0.3}, 0.002)
    page.locator(".timeline button").nth(2).click()
    assert drawn_box(page) is None


@pytest.mark.skipif(not shutil.which("curl"), reason="there is no curl on PATH")
@pytest.mark.parametrize("file_name", [None, """it's "a;b", $HOME \\.png"""])
def test_text_stays_text_and_copied_code_runs(page, keyed, base_model, tmp_path, file_name):
    page.goto(keyed.url)
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("API key").blur()
    expect(page.get_by_role("button", name="+ box")).to_be_disabled()
    for _ in range(3):
        page.get_by_label("Remove the question").first.click()
    state = f'{{"n": 1.0, "big": 12345678901234567890123, "text": {json.dumps(MARKUP)}}}'
    page.locator("#state").fill(state)
    page.get_by_label("JSON").check()
    add(page, "choice", id=MARKUP, instructions=MARKUP, criteria=f"2\n1: One\n__proto__\n{MARKUP}")
    if file_name:
        (tmp_path / file_name).write_bytes(PHOTO)
        drop(page, file_name, "image/png", PHOTO)

    criteria = {"2": None, "1": "One", "__proto__": None, MARKUP: None}
    questions = {MARKUP: {"type": "choice", "instructions": MARKUP, "criteria": criteria}}
    expected = base_model.system_one(state=json.loads(state), questions=questions, images=[PHOTO] * bool(file_name))
    assert_close(ask(page), expected)
    expect(page.locator(".answer .id")).to_have_text(MARKUP)
    assert MARKUP in page.locator(".bar .label").all_text_contents()
    assert page.locator("img").count() == bool(file_name)

    for tab, interpreter in (("curl", "sh"), ("Python", sys.executable)):
        page.get_by_role("button", name=tab).click()
        page.get_by_role("button", name="Copy").click()
        expect(page.locator("#copy")).to_have_text("Copied")
        code = page.evaluate("navigator.clipboard.readText()")
        assert KEY not in code
        environment = ENVIRONMENT | {"ONEPASS_API_KEY": KEY}
        assert_close(
            json.loads(subprocess.check_output([interpreter, "-c", code], cwd=tmp_path, env=environment)), expected
        )
    assert not (tmp_path / "run").exists()


def test_mistakes_in_the_form_are_named(page, server):
    page.goto(server.url)
    add(page, "noul", id="team")
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("alert")).to_have_text("The question id “team” is given twice.")
    expect(page.locator("#copy")).to_be_disabled()
    page.get_by_label("JSON").check()
    page.locator("#state").press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("The state is not valid JSON")


def test_the_examples_work_on_the_sample(page, tmp_path):
    with Server(tmp_path, "sample") as sample:
        page.goto(sample.ready().url)
        expect(page.locator("#sample-note")).to_be_visible()
        assert ask(page)["answers"]["intent"]["choice"] == "transaction_charged_twice"
        page.get_by_role("button", name="Picture").click()
        expect(page.locator("#file-name")).to_have_text("shapes.png")
        ask(page)
        assert_close(drawn_box(page), {"top": 0.55, "bottom": 0.85, "left": 0.62, "right": 0.845}, 0.02)
        page.get_by_role("button", name="Clip", exact=True).click()
        expect(page.locator("#file-name")).to_have_text("shapes.webm")
        track = ask(page)["answers"]["green square"]["track"]
        assert [round(point["visible"]) for point in track] == [1, 1, 1, 0, 1, 1]
