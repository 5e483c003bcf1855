"""Each family's real chat template, with its real tokenizer or with SmolLM2's and the family's markers added."""

import json
from typing import NamedTuple

import transformers
from tokenizers import AddedToken


class Family(NamedTuple):
    template: str
    """The name of a file in the test data, or of a repository on the hub."""
    reply_format: str
    special: str = ""
    """Its special tokens. The first is the tokenizer's `eos_token`."""
    markup: str = ""
    """Added tokens that are not special."""
    reasons: bool = False
    written_call: str | None = None
    """For a template that does not render calls: how the model writes them, with their JSON in place of `%s`."""
    calls_once: bool = False
    source: str = ""
    """A template of our own, where the test data has none."""


CHATML = "<|im_end|> <|im_start|>"
QWEN = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
LLAMA = "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>"
GEMMA = '<eos> <|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'
HARMONY = "<|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>"
MISTRAL = "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS]"
GRANITE = "<|end_of_text|> <|start_of_role|> <|end_of_role|>"
PHI = "<|endoftext|> <|end|> <|system|> <|user|> <|assistant|>"
TAGGED_JSON = "<tool_call>\n%s\n</tool_call>"
MISTRAL_LIST = """{{ tools | tojson }}
{%- for message in messages %}
    {%- for call in message.tool_calls %}
        {{- raise_exception("An id has nine characters.") if call.id | length != 9 }}
        {{- "[TOOL_CALLS][" if loop.first else ", " }}
        {{- (call.function | tojson)[:-1] + ', "id": "' + call.id + '"}' }}
        {{- "]" if loop.last }}
    {%- endfor %}
    {{- message.content + "</s>" if message.role == "assistant" else "[INST]" + message.content + "[/INST]" }}
{%- endfor %}"""

FAMILIES = {
    family.template.rpartition("/")[2]: family
    for family in [
        Family("qwen3", "Hermes", CHATML, QWEN, reasons=True),
        Family("granite-4.0", "Hermes", GRANITE, QWEN),
        Family("gemma-3", "Hermes", "<end_of_turn> <start_of_turn>", written_call=TAGGED_JSON),
        Family("llama-3.1-instruct", "Llama3", LLAMA, calls_once=True),
        Family("Qwen3-Coder", "QwenCoder", CHATML, QWEN),
        Family("Qwen3.5", "QwenCoder", CHATML, QWEN, reasons=True),
        Family("Nemotron-3.5", "QwenCoder", CHATML, QWEN, reasons=True),
        Family("gemma-4-31B", "Gemma4", GEMMA, reasons=True),
        Family("gpt-oss", "Harmony", HARMONY, reasons=True, calls_once=True),
        Family("Muse-Glimmer", "Glimmer", "<|end_of_text|> <|start|> <|message|> <|eom|> <|eot|>", reasons=True),
        Family("Ministral-3-Reasoning", "Mistral", f"{MISTRAL} [THINK] [/THINK]", reasons=True),
        Family("Mistral-Small-3.2", "Mistral", MISTRAL),
        Family("Mistral-list", "MistralList", MISTRAL, source=MISTRAL_LIST),
        Family("granite-3.3", "Granite3", f"{GRANITE} <|tool_call|>", written_call="<|tool_call|>[%s]"),
        Family("ibm-granite/granite-3.1-1b-a400m-instruct", "Granite3", written_call="<tool_call>[%s]"),
        Family(
            "Phi-4-mini",
            "Phi4",
            PHI,
            "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|>",
            written_call="<|tool_call|>[%s]<|/tool_call|>",
        ),
        Family("HuggingFaceTB/SmolLM3-3B", "SmolLM3", reasons=True, written_call=TAGGED_JSON),
    ]
}


def save_tokenizer(family, smol_folder, templates, folder):
    if "/" in family.template:
        tokenizer = transformers.AutoTokenizer.from_pretrained(family.template)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
        special = family.special.split()
        tokenizer.add_special_tokens({"eos_token": special[0]})
        tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in special])
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in family.markup.split()])
        tokenizer.chat_template = family.source or (templates / f"{family.template}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"eos_token_id": tokenizer.eos_token_id}))
    return tokenizer
