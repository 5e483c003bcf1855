"""The routes behind the console, without a browser."""

import itertools
from html.parser import HTMLParser

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from preheat.billing.keys import Key
from preheat.billing.rates import RateLimiter
from preheat.console.markdown import render_markdown
from preheat.errors import RateLimitError
from tests.support.live import user, wait_for

TAGS = {"p", "br", "hr", "em", "strong", "s", "code", "pre", "blockquote", "ul", "ol", "li", "a"}
TAGS |= {"h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td"}
FRAGMENTS = [
    *("<script>", "<img src=x onerror=y>", "<!--", "&lt;", '"', "<", ">", "[", "![", "](", ")", " ", "\n", "`", "```"),
    *("javascript:x", "JaVa&#83;cript:x", "data:text/html,x", "//a.example", "https://a.example", "*", "# ", "1. "),
    *("[a](", "![a](", '" onclick="x', "a|b\n:-|-:\n"),
]


def elements_of(html):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join))
def test_markdown_yields_only_harmless_elements(text):
    for tag, attributes in elements_of(render_markdown(text)):
        assert tag in TAGS
        assert attributes.keys() <= {"href", "target", "rel", "class", "start"}
        assert attributes.get("href", "") == "" or attributes["href"].startswith("https://")


@pytest.mark.parametrize("address", ["javascript:x", "JaVa&#83;cript:x", "data:image/png;base64,AA", "file:x", "/docs"])
def test_only_web_and_mail_addresses_become_links(address):
    assert elements_of(render_markdown(f"[a]({address}) ![a]({address}) <{address}>")) == [("p", {})]


@pytest.mark.parametrize(
    "text",
    ["[a]: https://a.example/" + "x" * 5000 + "\n\n" + "[a] " * 1000, "|a" * 250 + "\n" + "|-" * 250 + "\na" * 250],
    ids=["references", "padded table"],
)
def test_a_short_text_cannot_grow_into_a_huge_page(text):
    assert len(render_markdown(text)) < 10 * len(text)


def test_lookups_have_a_limit_of_their_own(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 1000.0)
    limiter = RateLimiter()
    key = Key("app", "app", requests_per_minute=1)
    for _ in range(600):
        limiter.take(key, "lookups", 1)
    with pytest.raises(RateLimitError, match="600 lookups a minute"):
        limiter.take(key, "lookups", 1)
    limiter.take(key, "requests", 1)
    assert limiter.rates(key).keys() == {"requests"}


def test_tokens_and_their_pieces_are_spelled_alike(puppet, qwen_folder):
    text = "a cat 今天"
    explained = puppet.http.post("/tokens/explain", json={"text": text}).json()
    for token in explained["tokens"][1:]:
        assert explained["piece_texts"][token["name"]] == token["text"]
    assert {" ", "今", "\\xe4\\xbb"} <= set(explained["piece_texts"].values())

    token_ids = transformers.AutoTokenizer.from_pretrained(qwen_folder).encode(text)
    described = puppet.http.post("/tokens/describe", json={"prompt": text}).json()
    assert described == puppet.http.post("/tokens/describe", json={"tokens": token_ids}).json()
    assert bytes(itertools.chain(*(token["bytes"] for token in described["tokens"]))) == text.encode()
    assert puppet.http.post("/tokens/describe", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"


def test_a_client_that_hung_up_finds_its_row_by_the_replys_id(puppet):
    puppet.will_say("word " * 1500)
    with puppet.client.chat.completions.create(model="any", messages=user("Go on"), stream=True) as stream:
        reply_id = next(chunk.id for chunk in stream if chunk.choices[0].delta.content)
    (row,) = wait_for(lambda: puppet.http.get("/v1/usage", params={"request": reply_id}).json()["data"])
    assert (row["request"], row["outcome"]) == (reply_id, "cancelled")
    assert row["cost"] > 0
