"""The console, in Chromium."""

import re
import shutil

import pytest
import torch
import transformers
from playwright.sync_api import expect, sync_playwright

from tests.support.console import BEGINNING, Console, save_model
from tests.support.live import require, wait_for
from tests.support.puppet import Puppet
from tests.support.storage import Store

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
RULES = "Today is 2 March. " + "Answer briefly, and never mention the weather in Bergen. " * 6
LEAD = "The best thing about winter is"
ENDLESS = "word " * 4000
DOLLAR = 10**12


@pytest.fixture(scope="module")
def browser():
    chromium = require(shutil.which("chromium"), "Chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-component-update"])


@pytest.fixture(scope="module")
def folder(test_data, tmp_path_factory):
    return save_model(test_data / "qwen3-0.6b", tmp_path_factory.mktemp("console-model"))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("console-data"))


@pytest.fixture(scope="module")
def live(folder, store):
    """Its cache is so small that a long system prompt cannot be pinned."""
    limits = ["--max-context", 4096, "--cache-device", "1536KiB", "--cache-disk", 0]
    with Puppet(folder, *store.flags, *limits, "--no-preheat", "--no-speculation") as live:
        yield live
        assert "Traceback" not in live.log


@pytest.fixture
def add_key(live, store):
    """The server needs a key until the test ends."""

    def add(name, **fields):
        secret = store.add_key(name, **fields)
        wait_for(lambda: live.http.get("/v1/key").status_code == 401)
        return secret

    yield add
    with store.database.transaction(writes="keys") as connection:
        connection.exec_driver_sql("DELETE FROM keys")
    wait_for(lambda: live.http.get("/v1/key").status_code == 200)


@pytest.fixture
def visit(browser, live):
    """Opens a view. No script may fail, and nothing may be fetched from elsewhere."""
    pages = []
    faults = []

    def open_view(view, *replies, key=None, **options):
        live.will_say(*replies)
        page = browser.new_page(**options)
        pages.append(page)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(live.url) or faults.append(request.url))
        page.goto(f"{live.url}/#{view}")
        console = Console(page)
        if key:
            console.enter_key(key)
            expect(console.dialog).to_be_hidden()
        return console

    yield open_view
    for page in pages:
        page.close()
    assert faults == []


def test_a_chat_shows_receipts_hits_pins_and_a_miss(visit):
    console = visit("chat", "Hello there, and welcome.")
    filler = "Be kind.\n" * 60
    console("#system").fill(filler + RULES + filler)
    console.say("Hi")
    console.say("More")
    expect(console.last_reply).to_contain_text(re.compile(r"\d\d of \d+ cached.*cost.*ms to first token.*tokens/s"))
    expect(console("#rendered .cached")).to_contain_text("Hello there, and welcome.")
    expect(console("#rendered .computed")).to_contain_text("More")

    console("#system").fill(filler + RULES.replace("2", "3") + filler)
    console("#pin").check()
    console.say("Again")
    expect(console.last_reply).to_contain_text("pinned for 5 minutes")
    expect(console("#miss")).to_contain_text(f"messages[0].content, character {len(filler) + 9}")
    expect(console("#rendered mark + .pinned")).to_contain_text(re.compile("^3 March"))
    expect(console("#rendered mark")).to_be_in_viewport()
    console.page.get_by_label("Source").check()
    expect(console("#rendered .user")).to_have_text(["Hi", "More", "Again"])

    console.message.fill("A draft.\n" * 10)
    expect(console(".receipt").last).to_be_in_viewport()
    console("#system").fill("word " * 3500)
    console.say("Once more")
    expect(console.last_reply).to_contain_text("Not pinned: the system prompt does not fit")


def test_an_edit_shows_a_miss_in_the_shortest_chat(visit):
    console = visit("chat", "Yes.")
    console.say("Hi")
    console("#system").fill("You are a concise, stern assistant.")
    console.say("Hm")
    expect(console("#miss")).to_contain_text("in the system prompt")
    expect(console("#rendered mark + .computed")).to_contain_text(re.compile("^ stern"))
    console.say("So")
    expect(console("#rendered .cached")).to_contain_text("stern")
    expect(console("#miss")).to_be_hidden()


def test_replies_are_markdown_and_never_html(visit, live):
    links = f"[web]({live.url}/health) [bad](javascript:void(0)) ![cat]({live.url}/cat.png)"
    console = visit("chat", f"<think>\n{MARKUP}\n</think>\n\n{MARKUP}\n\n- **a** `b`\n\n{links}\n\nx|y\n-|-:\n1|2")
    console.say(f"**{MARKUP}**")
    expect(console(".markdown td").last).to_have_css("text-align", "right")
    expect(console(".question")).to_have_text(f"**{MARKUP}**")
    expect(console(".markdown > p:first-child")).to_have_text([MARKUP] * 2)
    expect(console(".markdown li strong")).to_have_text("a")
    expect(console(".markdown a")).to_have_text(["web", "Image: cat"])
    console.go_to("Tokens")
    console("#sample").fill(MARKUP)
    expect(console("#by-characters .chip")).to_have_count(len(MARKUP))
    expect(console("main img")).to_have_count(0)
    expect(console.page).to_have_title("Preheat")


def test_a_refused_message_returns_ahead_of_new_text(visit):
    console = visit("chat")
    question = "word " * 5000 + "end"
    held = console.hold("**/v1/chat/completions")
    console.send(question)
    console.message.fill("And another")
    held().continue_()
    expect(console.alert).to_contain_text("maximum context length")
    console.page.keyboard.type(" thing")
    expect(console.message).to_have_value(f"{question}\n\nAnd another thing")
    console.button("New chat").click()
    expect(console.alert).to_be_hidden()


def test_a_stopped_turn_stays_and_has_the_ledgers_receipt(visit, store):
    console = visit("chat", ENDLESS)
    console("#max-tokens").fill("4000")
    held = console.hold("**/v1/chat/completions")
    console.send("Stopped at once")
    console.message.fill("New text")
    route = held()
    console.button("Stop").click()
    route.continue_()
    expect(console.last_reply).to_contain_text(re.compile("Stopped by you.*cost"))
    expect(console.message).to_have_value("New text")

    console.button("Send").dblclick()
    expect(console.last_reply).to_contain_text("word " * 20)
    expect(console.last_reply).to_have_attribute("aria-busy", "true")
    console.button("Stop").click()
    expect(console.last_reply).to_contain_text(re.compile("Stopped by you.*cost"))
    expect(console(".question")).to_have_text(["Stopped at once", "New text"])
    row = store.usage("request")[-1]
    assert console.figure("out") == row["output_tokens"] >= 20
    assert console.figure("cost") == pytest.approx(row["cost"] / DOLLAR, rel=0.01)
    expect(console("#rendered")).to_contain_text("New text")


def test_a_reload_and_a_new_chat_lose_nothing(visit):
    console = visit("chat", "**First**", ENDLESS)
    console("#system").fill("Be brief.")
    console("#max-tokens").fill("4000")
    console.say("One")
    console.send("Two")
    expect(console.last_reply).to_contain_text("word word")
    console.message.fill("Half a thought")
    console.page.reload()
    expect(console.last_reply).to_contain_text(re.compile("word word.*Interrupted.*cost", re.DOTALL))
    expect(console(".markdown strong")).to_have_text("First")
    expect(console("#rendered .cached")).to_contain_text("Be brief.")
    expect(console("#system")).to_have_value("Be brief.")

    console.button("New chat").dblclick()
    expect(console(".question")).to_have_count(0)
    console.button("Bring back the last chat").click()
    expect(console(".question")).to_have_text(["One", "Two"])
    expect(console.message).to_have_value("Half a thought")


def test_a_turn_says_which_limit_ended_it(visit, add_key):
    # At the default prices, this pays for two short prompts, one long one and some 300 tokens of output.
    console = visit("chat", ENDLESS, key=add_key("limited", budget=DOLLAR * 6 // 1000))
    console("#max-tokens").fill("3")
    console.say("Hi")
    expect(console.last_reply).to_contain_text("length limit")
    console("#max-tokens").fill("4000")
    console.say("word " * 4040)
    expect(console.last_reply).to_contain_text("context is full")
    console.button("New chat").click()
    console.say("Hi")
    expect(console.last_reply).to_contain_text("budget ran out")


def test_lookups_leave_a_keys_requests_to_its_turns(visit, add_key):
    console = visit("tokens", "*Hello*", key=add_key("slow", requests_per_minute=2))
    for text in ("one", "two", "three"):
        console("#sample").fill(text)
        console.button(text).click()
        expect(console("#token-detail")).to_contain_text(f"{text} has the id")
    console.go_to("Chat")
    for text in ("Hi", "More"):
        console.say(text)
        expect(console.last_reply.locator("em")).to_have_text("Hello")
        expect(console("#rendered")).to_contain_text(text)


def test_a_key_can_be_declined_changed_and_forgotten(visit, add_key):
    first = add_key("first")
    console = visit("chat", "Hello")
    console.button("Cancel").click()
    console.send("Hi")
    expect(console.alert).to_contain_text("needs a key")
    console.button("Key").click()
    console.enter_key("wrong")
    expect(console.dialog).to_contain_text("wrong or revoked")
    console.enter_key(first)
    expect(console.message).to_have_value("Hi")
    expect(console.dialog).to_be_hidden()
    console.say("Hi")

    second = add_key("second")
    console.button("Key: first").click()
    console.enter_key(second)
    console.button("Key: second").click()
    console.button("Forget my key").click()
    expect(console(".question")).to_have_text("Hi")
    console.go_to("Usage")
    expect(console.alert).to_contain_text("needs a key")
    assert second not in console.page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_usage_is_a_tenants_own_and_all_for_an_admin(visit, live, add_key):
    secret = add_key("app", tenant="acme", budget=DOLLAR)
    console = visit("usage", "Hello", key=secret)
    expect(console("#usage")).to_contain_text("No requests in this period.")
    live.client.api_key = secret
    cost = live.ask().usage.cost + live.ask().usage.cost
    console.button("Refresh").click()
    expect(console("#totals dd")).to_have_text(["2", re.compile(r"\$"), re.compile(r"\$"), "44.4%", "$0.999"])
    assert float(console("#by-day td").nth(2).inner_text()[1:]) == pytest.approx(cost, rel=0.01)
    expect(console("#by-key td:first-child")).to_have_text(["app"])
    expect(console(".tier").first).to_contain_text(re.compile(r"Device10 of [\d,]+ tokens"))
    assert live.http.get("/v1/cache?all_tenants=true", headers={"x-api-key": secret}).status_code == 403

    console.button("Key: app").click()
    console.enter_key(add_key("boss", role="admin"))
    expect(console("#by-key tr:has-text('acme') td")).to_contain_text(["app", "acme", "2"])
    expect(console(".tier").first).to_contain_text(re.compile(r"Device[1-9][\d,]+ of"))


def test_the_next_tokens_odds_are_those_of_transformers(visit, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    lead = tokenizer(LEAD, return_tensors="pt")
    assert tokenizer.decode(lead.input_ids[0]) == BEGINNING + LEAD
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(**lead).logits[0, -1]
    console = visit("next")
    console("#temperature").fill("0.5")
    console("#top_k").fill("3")
    expect(console("#odds tbody tr:not(.dropped)")).to_have_count(3)
    for column, expected in ((3, logits.softmax(0).topk(3).values), (4, (logits.topk(3).values / 0.5).softmax(0))):
        texts = console(f"#odds td:nth-child({column})").all_inner_texts()[:3]
        assert [float(text.rstrip("%")) for text in texts] == pytest.approx((100 * expected).tolist(), abs=0.5)


def test_draws_add_only_their_text_and_the_bars_follow_the_input(visit, live):
    console = visit("next", " cold")
    lead = "A line.\n" * 20 + LEAD
    console("#lead").fill(lead)
    console.button("Draw one").dblclick()
    expect(console("#lead")).to_have_value(lead + " cold cold")
    assert console("#lead").evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight") < 2
    expect(console("#odds")).to_have_attribute("aria-busy", "false")

    held = console.hold("**/v1/completions")
    console.button("Draw one").click()
    route = held()
    live.will_say(" stale", " fresh")
    console("#lead").fill("Bread is")
    route.continue_()
    expect(console("#odds td").first).to_have_text("·fresh")
    expect(console("#drawn")).to_be_empty()
    expect(console("#next-bill")).to_contain_text(re.compile(r"\d requests, \$0\.0"))

    console("#lead").fill("word " * 5000)
    expect(console.alert).to_contain_text("maximum context length")
    expect(console("#odds table")).to_have_count(0)


def test_a_paste_is_counted_whole_or_refused_aloud(visit, folder):
    console = visit("tokens")
    text = " ".join(f"Line {number}, again." for number in range(500))
    console("#sample").fill("")
    console.page.keyboard.insert_text(text)
    token_ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)
    expect(console("#by-tokens h3")).to_have_text(f"Tokens {len(token_ids):,}")
    expect(console("#by-words h3")).to_have_text("Words 1,500")
    console.button(f"Show all {len(token_ids):,}").click()
    expect(console("#by-tokens .chip")).to_have_count(len(token_ids))

    console("#sample").fill("a " * 1000 + "unbelievably")
    expect(console("#by-words h3")).to_have_text("Words 1,001")
    console.page.get_by_label("Merges done").press("End")
    expect(console("#merge-pieces .fresh")).to_be_in_viewport()

    console("#by-tokens .chip").first.click()
    console("#sample").fill("a" * 20_001)
    expect(console.alert).to_contain_text("20,001 characters")
    expect(console("#tokens-view .chip")).to_have_count(0)
    console.page.reload()
    expect(console("#sample")).to_have_value("a" * 20_001)


def test_a_token_has_one_spelling_and_its_neighbours_are_a_tab_away(visit):
    console = visit("tokens", " 猫")
    console("#sample").fill("今天, a 猫\n\u200b")
    spellings = ["今天", ",", "·a", r"·\xe7", r"\x8c", r"\xab ends 猫", "↵", r"\u{200b}"]
    expect(console("#by-tokens .chip")).to_have_text(spellings)
    expect(console("#by-words .chip")).to_have_text(["今天", "a", "猫"])
    for key in ("Tab", "ArrowRight", "ArrowRight", "ArrowRight", "Enter"):
        console.page.keyboard.press(key)
    expect(console("#token-detail p .chip")).to_have_text(spellings[3])
    console.page.keyboard.press("Tab")
    expect(console("#token-detail button").first).to_be_focused()

    expect(console("#merge-pieces .chip").first).to_have_text(r"\xe4")
    console.page.get_by_label("Merges done").press("End")
    expect(console("#merge-pieces .chip")).to_have_text(spellings)
    console.go_to("Next token")
    expect(console("#odds td").first).to_have_text(spellings[3])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_view_fits_a_phone(visit, add_key, scheme):
    secret = add_key(scheme.ljust(64, "W"), role="admin", budget=DOLLAR)
    reply = "x" * 200 + "\n```\n" + "code " * 40 + "\n```\n" + "line\n" * 30
    console = visit("chat", reply, key=secret, viewport={"width": 320, "height": 640}, color_scheme=scheme)
    console.say("y" * 200)
    held = console.hold("**/v1/chat/completions")
    console.send("Am I in view?")
    expect(console(".question").last).to_be_in_viewport()
    held().continue_()
    expect(console(".receipt").nth(1)).to_be_in_viewport()

    contents = {"Chat": "#rendered", "Next token": "#odds table", "Tokens": "#by-bytes", "Usage": "#by-key"}
    for view, content in contents.items():
        console.go_to(view)
        expect(console(content)).to_be_visible()
        assert console.faults_of_layout() == []
    red = int(re.search(r"\d+", console.page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red < 128) == (scheme == "dark")
