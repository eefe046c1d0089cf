"""The page at /: who gets it, what its figures tell whom, and how it works in a real browser."""

import re
import shutil

import pytest

from headrace.server.access import Access
from headrace.server.browsers import Browsers
from tests.support.servers.seeing import CHAT, call, three_teams
from tests.support.servers.server import is_idle, serve_in_thread, wait_until

HTML = "text/html,application/xhtml+xml,*/*;q=0.8"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.fixture(scope="module")
def _teams(_shared_script):
    _shared_script.say("ok")
    with serve_in_thread(_shared_script.config(), roster=three_teams()) as server:
        for tenant in ("chat", "bulk", "bulk", "bulk"):
            call(server, "/v1/chat/completions", CHAT, tenant)
        yield server


@pytest.fixture
def teams(_teams, script):
    return _teams


def test_browsers_get_the_page_without_a_key_and_other_clients_ollamas_text(teams):
    page = call(teams, "/", accept=HTML)
    assert page.headers["content-type"].startswith("text/html")
    assert page.headers["content-security-policy"].startswith("default-src 'none';")
    assert "unsafe" not in page.headers["content-security-policy"]
    assert len(page.content) < 32 << 10
    assert call(teams, "/", tenant="chat").text == "Ollama is running"
    assert call(teams, "/", tenant="chat", accept=HTML, user_agent="Java/17").text == "Ollama is running"
    assert call(teams, "/overview", accept=HTML).status_code == 401


def test_an_operator_sees_every_tenant_and_the_engines_load(teams):
    overview = call(teams, "/overview?findings", tenant="ops").json()
    assert [tenant["name"] for tenant in overview["tenants"]] == ["ops", "chat", "bulk"]
    assert overview["engines"][0]["memory_bytes"] > 10 << 20
    assert "'bulk'" in overview["findings"][0]["detail"]


def test_nothing_that_another_does_moves_a_tenants_figures(teams, script):
    before = call(teams, "/overview?findings", tenant="chat").text
    script.say_for_ever()
    with teams.client.with_options(api_key="ops-key").chat.completions.create(**CHAT, stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert call(teams, "/overview", tenant="ops").json()["engines"][0]["running"] == 1
        assert call(teams, "/overview?findings", tenant="chat").text == before
    wait_until(lambda: is_idle(teams.llm))
    assert "bulk" not in before
    assert "requests_per_minute" in call(teams, "/overview?findings", tenant="bulk").json()["findings"][0]["headline"]


@pytest.mark.parametrize(
    ("host", "origin", "admitted"),
    [
        ("192.168.1.5:8000", "http://192.168.1.5:8000", True),
        ("[fd00::5]:8000", "http://[fd00::5]:8000", True),
        ("llm.example", "https://llm.example", True),
        ("192.168.1.5:8000", "http://192.168.1.5:9000", False),
        ("192.168.1.5:8000", "https://other.example", False),
        ("other.example:8000", "http://other.example:8000", False),
    ],
)
def test_without_keys_the_page_may_post_under_an_address_or_a_given_name(host, origin, admitted):
    browsers = Browsers(Access(hosts=["*", "llm.example"]))
    assert (browsers.objection({}, {b"host": host.encode(), b"origin": origin.encode()}) is None) == admitted


@pytest.fixture
def page():
    """It must raise no error, break no policy and ask no other server. Playwright turns background networking off."""
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "this test needs Chromium on the path"
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        page = browser.new_page()
        complaints, urls = [], []
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert [each for each in complaints if "Failed to load resource" not in str(each)] == []
    assert [url for url in urls if not url.startswith("http://127.0.0.1:") or "-key" in url] == []


def expect(locator):
    from playwright import sync_api

    return sync_api.expect(locator)


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Open").click()


@pytest.mark.full
def test_the_page_asks_for_a_key_and_shows_each_tenant_its_own(teams, page):
    page.goto(teams.url)
    sign_in(page, "wrong 鍵")
    expect(page.locator("#key-error")).to_contain_text("does not accept")
    expect(page.locator("main")).to_be_hidden()

    sign_in(page, "ops-key")
    expect(page.locator("#tenants th")).to_have_text(["ops", "chat", "bulk"])
    expect(page.locator("#findings")).to_contain_text("1 of 'bulk'")
    expect(page.locator("#models")).to_contain_text(re.compile(r"Memory\d+ MiB"))
    expect(page.locator("#plots figure").first.locator("path.line")).to_be_attached()
    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("() => document.documentElement.scrollWidth") == 320

    page.get_by_role("button", name="Forget key").click()
    assert "bulk" not in page.content()
    sign_in(page, "chat-key")
    expect(page.locator("#tenants th")).to_have_text(["chat"])
    assert "bulk" not in page.content()
    assert page.context.storage_state() == {"cookies": [], "origins": []}


@pytest.mark.full
def test_the_box_chats_and_classifies_and_all_text_stays_text(server, script, page):
    page.goto(server.url)
    script.spell_out(MARKUP)
    page.get_by_label("Message").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("#cost")).to_contain_text("out")
    expect(page.locator("#turns > div")).to_have_text([MARKUP, MARKUP])
    assert page.locator("main img, main b").count() == 0

    script.say_for_ever()
    page.get_by_label("Message").fill("More")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#turns > div").nth(3)).to_contain_text("okok")
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: is_idle(server.llm))

    script.say("b")
    page.get_by_text("Classifier").click()
    page.get_by_label("Text to classify").fill("Hi")
    page.get_by_label("Labels").fill("a\na")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#trial-error")).to_contain_text("choices")
    page.get_by_label("Labels").fill(f"{MARKUP}\n\n b \n")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#verdict li span:first-child")).to_have_text(["b", MARKUP])
    assert page.locator("main img, main b").count() == 0
