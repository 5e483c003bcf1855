"""The path of a request around the model: its prompt, its grammar and the reading of its reply."""

import json
from array import array
from functools import cached_property

from preheat.chat.output import Delta, call_entry
from preheat.chat.parser import OutputParser
from preheat.chat.preparation import Preparer
from preheat.chat.request import ChatRequest
from preheat.chat.served_model import ServedModel
from preheat.engine.messages import Token
from preheat_model.checkpoint import Checkpoint
from preheat_model.sampling.grammar import GrammarCompiler
from preheat_model.text.prompt import Conversation
from tests.support.reply_families import save_tokenizer

USER = {"role": "user", "content": "Go."}
THINKING = {"enable_thinking": True}


def tool(name, properties, *, strict=False, **keywords):
    parameters = {"type": "object", "properties": properties, **keywords}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters, "strict": strict},
    }


class Reader:
    def __init__(self, family, smol_folder, templates, folder):
        self.family = family
        self.folder = folder
        self.official = save_tokenizer(family, smol_folder, templates, folder)
        self.model = ServedModel("any", Checkpoint(folder), vocab_size=len(self.official))

    @cached_property
    def compiler(self):
        return GrammarCompiler(Checkpoint(self.folder), self.model.vocab_size)

    def prepare(self, tools=(), messages=(USER,), variables=THINKING, ending="new_reply", **options):
        request = ChatRequest(prompts=[Conversation(messages, tools, variables, ending)], **options)
        return Preparer(self.model, request, 8192).prepare()[0]

    def encode(self, *pieces):
        return [token_id for piece in pieces for token_id in self.official.encode(piece, add_special_tokens=False)]

    def spell(self, token_ids):
        """The same text with one token for each character, as far as the vocabulary allows. Markers stay whole."""
        spelled = []
        for token_id in token_ids:
            text = self.official.decode(token_id)
            is_whole = token_id in self.official.added_tokens_decoder or not text.isascii()
            spelled += [token_id] if is_whole else self.encode(*text)
        return spelled

    def written(self, tools, calls, reasoning=""):
        """The tokens of a reply with these calls, as transformers renders the template, less the one that ends it."""
        entries = [call_entry(f"a1b2c3d4{index}", *call) for index, call in enumerate(calls)]
        message = {"role": "assistant", "content": "", "tool_calls": entries}
        if self.family.written_call:
            texts = [json.dumps({"name": name, "arguments": value}, ensure_ascii=False) for name, value in calls]
            if "[" in self.family.written_call:
                texts = [", ".join(texts)]
            thought = f"<think>\n{reasoning}</think>\n" if reasoning else ""
            return self.encode(thought + "\n".join(self.family.written_call % text for text in texts))
        if reasoning and self.family.reply_format == "Mistral":
            message["content"] = [{"type": "thinking", "thinking": reasoning}]
        elif reasoning:
            message |= {"reasoning_content": reasoning, "thinking": reasoning}
        options = {"tools": tools, "tokenize": False, **THINKING}
        prompt = self.official.apply_chat_template([USER], add_generation_prompt=True, **options)
        whole = self.official.apply_chat_template([USER, message], **options)
        assert whole.startswith(prompt)
        token_ids = self.encode(whole[len(prompt) :])
        end = min(index for index, token_id in enumerate(token_ids) if token_id in self.model.stop_token_ids)
        return token_ids[:end]

    def read(self, prepared, token_ids, finish_reason="stop"):
        """The output, and the text that each token added to it."""
        if finish_reason == "stop":
            token_ids = [*token_ids, min(self.model.stop_token_ids)]
        parser = OutputParser(prepared.reading)
        streamed = []
        for count, token_id in enumerate(token_ids, 1):
            if not parser.output.ending:
                delta = Delta(0)
                parser.push(Token(0, 0, token_id, None, finish_reason if count == len(token_ids) else None), delta)
                streamed.append("".join(text for _, text in delta.pieces))
        return parser.output, streamed

    def matcher(self, prepared):
        return self.compiler.compile(prepared.job.grammar, prepared.job.stop_token_ids)

    def accepts(self, prepared, token_ids):
        """Whether the grammar's masks allow each token, and then the reply's end."""
        matcher = self.matcher(prepared)
        output = array("i")
        for token_id in [*token_ids, max(prepared.job.stop_token_ids)]:
            if not matcher.mask_after(output)[token_id >> 3] >> (token_id & 7) & 1:
                return False
            output.append(token_id)
        return not matcher.failure


def blocks(output):
    """Arguments are parsed."""
    return [(block.name, json.loads(block.text)) if block.name else (block.kind, block.text) for block in output.blocks]
