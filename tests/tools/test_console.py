"""The console, in Chromium."""

import re
import shutil

import pytest
import torch
import transformers
from playwright.sync_api import expect, sync_playwright

from tests.support.live import require
from tests.support.puppet import Puppet
from tests.support.storage import Store

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
RULES = "Today is 2 March. " + "Answer briefly, and never mention the weather in Bergen. " * 6


@pytest.fixture(scope="module")
def browser():
    chromium = require(shutil.which("chromium"), "Chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-component-update"])


@pytest.fixture
def visit(browser):
    """Opens a view. No script may fail, and nothing may be fetched from elsewhere."""
    pages, faults = [], []

    def open_view(live, view, **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(live.url) or faults.append(request.url))
        page.goto(f"{live.url}/#{view}")
        return page

    yield open_view
    for page in pages:
        page.close()
    assert faults == []


def say(page, text):
    count = page.locator(".receipt").count()
    page.get_by_role("textbox", name="Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator(".receipt")).to_have_count(count + 1)
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_a_chat_shows_receipts_hits_pins_and_a_miss(visit, puppet):
    page = visit(puppet.will_say("Hello there, and welcome."), "chat")
    expect(page.get_by_text("Ask something")).to_be_visible()
    page.get_by_label("System prompt").fill(RULES)
    say(page, "Hi")
    say(page, "More")
    expect(page.locator(".receipt").last).to_contain_text(
        re.compile(r"\d\d of \d+ cached.*cost.*ms to first token.*tokens/s")
    )
    expect(page.locator("#rendered .cached")).to_contain_text("Hello there, and welcome.")
    expect(page.locator("#rendered .computed")).to_contain_text("More")

    page.get_by_label("System prompt").fill(RULES.replace("2", "3"))
    page.get_by_label("Pin it").check()
    say(page, "Again")
    expect(page.locator("#miss")).to_contain_text("messages[0].content, character 9")
    expect(page.locator("#rendered mark + .pinned")).to_contain_text(re.compile("^3 March"))
    page.get_by_label("Source").check()
    expect(page.locator("#rendered .user")).to_have_text(["Hi", "More", "Again"])


def test_text_stays_text(visit, puppet):
    page = visit(puppet.will_say(f"<think>\n{MARKUP}\n</think>\n\n{MARKUP}"), "chat")
    say(page, MARKUP)
    expect(page.locator(".turn p")).to_have_text([MARKUP] * 3)
    page.get_by_role("link", name="Tokens").click()
    page.get_by_role("textbox", name="Text", exact=True).fill(MARKUP)
    expect(page.locator("#by-characters .chip")).to_have_count(len(MARKUP))
    assert (page.locator("main img").count(), page.title()) == (0, "Preheat")


def test_an_error_is_shown_and_the_question_kept(visit, puppet):
    page, question = visit(puppet, "chat"), "word " * 2999 + "end"
    page.get_by_role("textbox", name="Message").fill(question)
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(page.get_by_role("textbox", name="Message")).to_have_value(question)
    page.route("**/v1/**", lambda route: route.abort())
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")


def test_the_next_tokens_odds_are_those_of_transformers(visit, server, smol_folder):
    lead = transformers.AutoTokenizer.from_pretrained(smol_folder)(
        "The best thing about winter is", return_tensors="pt"
    )
    logits = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)(**lead).logits[0, -1]
    page = visit(server, "next")
    page.get_by_label("Temperature").last.fill("0.5")
    page.get_by_label("Top-k").fill("3")
    expect(page.locator("#odds tbody tr:not(.dropped)")).to_have_count(3)
    for column, expected in ((3, logits.softmax(0).topk(3).values), (4, (logits.topk(3).values / 0.5).softmax(0))):
        shown = [
            float(text.rstrip("%")) for text in page.locator(f"#odds td:nth-child({column})").all_inner_texts()[:3]
        ]
        assert shown == pytest.approx((100 * expected).tolist(), abs=0.3)

    best = page.locator("#odds td").first.inner_text().replace("·", " ")
    page.get_by_label("Top-k").fill("1")
    page.get_by_role("button", name="Draw one").click()
    expect(page.locator("#lead")).to_have_value("The best thing about winter is" + best)


def test_tokens_merges_and_neighbours_by_keyboard(visit, server):
    page = visit(server, "tokens")
    page.locator("#sample").fill("a cat 猫")
    expect(page.locator("#by-bytes .chip")).to_have_count(9)
    expect(page.locator("#by-words .chip")).to_have_text(["a", "cat", "猫"])
    expect(page.locator("#merge-pieces .chip")).to_have_count(9)
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#token-detail")).to_contain_text(re.compile("·cat has the id 2644.*576 numbers.*·dog"))
    page.get_by_label("Merges done").press("End")
    expect(page.locator("#merge-pieces .chip")).to_have_count(page.locator("#by-tokens button").count())
    page.get_by_role("button", name="Back").press("Enter")
    expect(page.locator("#merge-rule")).to_contain_text(re.compile(r"rule [\d,]+ joins"))


def test_it_asks_for_a_key_and_shows_that_keys_usage(visit, qwen_folder, tmp_path):
    secret = Store(tmp_path).add_key("app", budget=10**12)
    with Puppet(qwen_folder, "--data-dir", tmp_path, "--no-preheat") as live:
        page = visit(live.will_say("Hello"), "usage")
        for key, reason in (("wrong", "until you close"), (secret, "wrong or revoked")):
            expect(page.get_by_role("dialog")).to_contain_text(reason)
            page.keyboard.type(key + "\n")
        expect(page.get_by_text("No requests in this period.")).to_have_count(2)
        live.client.api_key = secret
        cost = live.ask().usage.cost + live.ask().usage.cost
        page.get_by_role("button", name="Refresh").click()
        expect(page.locator("#totals dd")).to_have_text(["2", re.compile(r"\$"), re.compile(r"\$"), "44.4%", "$1"])
        assert float(page.locator("#totals dd").nth(1).inner_text()[1:]) == pytest.approx(cost, rel=0.01)
        expect(page.get_by_role("img", name=re.compile("hit rate 44.4%"))).to_be_visible()
        expect(page.locator(".tier").first).to_contain_text(re.compile(r"10 of [\d,]+ tokens"))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_view_fits_a_phone(visit, puppet, scheme):
    page = visit(puppet.will_say("x" * 200), "chat", viewport={"width": 340, "height": 700}, color_scheme=scheme)
    say(page, "y" * 200)
    for view, content in (
        ("Chat", ".receipt"),
        ("Next token", "#odds table"),
        ("Tokens", "#by-bytes"),
        ("Usage", ".tier"),
    ):
        page.get_by_role("link", name=view).click()
        expect(page.locator(content).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 340
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red < 128) == (scheme == "dark")
