"""A model for the console's tests, and a page with the steps that a user takes on it."""

import re

import transformers
from playwright.sync_api import expect

from tests.support.checkpoints import QWEN3, random_model

BEGINNING = "<|endoftext|>"


def save_model(tokenizer_folder, folder):
    """Qwen3's tokenizer with a beginning-of-text token, around a tiny model that has clear favourites."""
    model = random_model("qwen3", **QWEN3, tie_word_embeddings=True, eos_token_id=151_645)
    model.model.norm.weight.data *= 4
    model.bfloat16().save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder, bos_token=BEGINNING, add_bos_token=True)
    tokenizer.save_pretrained(folder)
    return folder


class Console:
    def __init__(self, page):
        self.page = page
        self.message = page.get_by_role("textbox", name="Message")
        self.last_reply = page.locator(".answer").last
        self.alert = page.get_by_role("alert")
        self.dialog = page.get_by_role("dialog")

    def __call__(self, selector):
        return self.page.locator(selector)

    def go_to(self, view):
        self.page.get_by_role("link", name=view, exact=True).click()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def say(self, text):
        """Sends a message, and waits for its receipt."""
        count = self(".receipt").count()
        self.send(text)
        expect(self(".receipt")).to_have_count(count + 1)
        expect(self.button("Send")).to_be_enabled()

    def enter_key(self, secret):
        self.page.get_by_label("API key").fill(secret)
        self.button("Use this key").click()

    def hold(self, pattern):
        """Keeps requests from the server. Returns a function that waits for one, and gives its route."""
        held = []
        self.page.route(pattern, lambda route: held.append(route), times=1)

        def wait():
            for _ in range(600):
                if held:
                    return held[0]
                self.page.wait_for_timeout(50)
            raise AssertionError(f"The page made no request to {pattern}.")

        return wait

    def figure(self, label):
        """A number on the last receipt."""
        text = self(".receipt").last.inner_text()
        return float(re.search(rf"([\d.,]+) {label}", text)[1].replace(",", ""))

    def faults_of_layout(self):
        """The elements that reach past the window's side, or whose text is cut."""
        return self.page.evaluate(
            """() => [...document.querySelectorAll("html, body *")]
                .filter((node) => node.checkVisibility() && !node.closest(".markdown table, select"))
                .filter((node) => node.getBoundingClientRect().right > innerWidth
                    || (!node.querySelector(".chips") && node.scrollWidth > node.clientWidth + 1 && node.clientWidth))
                .map((node) => node.outerHTML.slice(0, 80))"""
        )
