"""A live server whose model says what a test tells it to."""

import itertools
import json
import tempfile
from pathlib import Path

import transformers

from tests.support.live import LiveServer

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]},
}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


OSLO, LIMA = (tagged("weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Lima"))


class Puppet(LiveServer):
    def __init__(self, folder, *arguments, ending="<|im_end|>"):
        self._ending = ending
        self._tokenizer, self._numbers = transformers.AutoTokenizer.from_pretrained(folder), itertools.count()
        self._stage = tempfile.TemporaryDirectory()
        self._file = Path(self._stage.name) / "play.json"
        self.will_say()
        hook = str(Path(__file__).with_name("puppet_hook"))
        super().__init__(folder, "--cache-device", "64MiB", *arguments, PYTHONPATH=hook, PUPPET_FILE=str(self._file))

    def will_say(self, *replies):
        """Each new prompt gets the next reply. The last one is repeated."""
        scripts = [self._tokenizer.encode(reply + self._ending, add_special_tokens=False) for reply in replies]
        draft = self._file.with_suffix(".new")
        draft.write_text(json.dumps({"number": next(self._numbers), "scripts": scripts}))
        draft.replace(self._file)
        return self

    def ask(self, messages="Hi", **options):
        return super().ask(messages, **{"max_tokens": 200} | options)
