"""The inputs whose results `make_files.py` has frozen, and the frozen files."""

import json
from pathlib import Path

import numpy as np

FROZEN = Path(__file__).parent / "frozen"
VOCAB_SIZE = 512
TOKEN_IDS = [(37 * position**2 + 11) % 499 for position in range(150)]
POSITIONS = [1, 40, 99, 149]
TEXTS = [
    "Hello world! It's 2024, and they'LL say we've paid $1234567.89 for camelCase and HTTPServer's I/O.\n/path/to\n",
    " Hello  world,   hello    there\t\ttabs \n \n\n  indented\r\n    def f(x):\n        return x  1  22 \n\n\n",
    "It's 2024 or 1234567, they'LL say: we've camelCase, HTTPServer's and I'M here!\n\n/path/to...\n/and/on   ",
    "café cafe\u0301 naïve Ångström A\u030angstro\u0308m ǅungla ½ ٣٤٥٦ ²³ \u00a0\u2003x\u200b\ufeff café cafe\u0301",
    "你好，世界。こんにちは 안녕 नमस्ते दुनिया नमस्ते สวัสดี Привет мир 你好，世界。",  # noqa: RUF001
    "🦙 👩\u200d👩\u200d👧 🇫🇷 \x00\x7f ▁ Ġ <0x41> [PAD510] \U0010ffff",
]
CONVERSATION = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": TEXTS[2] + TEXTS[3]},
    {"role": "assistant", "content": "\nIt's 2024."},
    {"role": "user", "content": TEXTS[4]},
]
NAMES = sorted(file.stem for file in FROZEN.glob("*.npz"))
SPLIT = FROZEN / "llama-Q4_K_M-00001-of-00002.gguf"


def file_of(name):
    return SPLIT if name == "llama-Q4_K_M" else FROZEN / f"{name}.gguf"


def logits_of_source(name):
    return np.load(FROZEN / f"{name}.npz")["logits"]


def token_ids_of_source(name):
    return json.loads(np.load(FROZEN / f"{name}.npz")["token_ids"].item())
