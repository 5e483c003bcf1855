"""The reply to POST /v1/chat/completions."""

from preheat.api.body import Json
from preheat.api.json_writer import Items
from preheat.api.openai.chat_request import ChatBody
from preheat.api.openai.choices import FINISH_REASONS, ChoicesReply
from preheat.api.openai.logprobs import token_logprobs
from preheat.chat.assessment import Assessment
from preheat.chat.completion import Completion
from preheat.chat.output import Block, Delta, Ending, Output, call_entry
from preheat.chat.scored_tokens import ScoredToken
from preheat.chat.served_model import ServedModel


class ChatReply(ChoicesReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, completion: Completion, model: ServedModel) -> None:
        super().__init__(body, completion, model)
        self._body = body
        self._announced: list[list[Block]] = [[] for _ in completion.outputs]

    def whole_choice(self, index: int, output: Output) -> Json:
        message: Json = output.as_message(with_reasoning=True) | {"refusal": None}
        if output.calls:
            message["content"] = message["content"] or None
            if self._body.uses_functions:
                message["function_call"] = message.pop("tool_calls")[0]["function"]
        scores = self._logprobs(output.logprobs)
        reason = self._finish_reason(output.ending)
        choice = {"index": index, "message": message, "logprobs": scores, "finish_reason": reason}
        return choice | self.token_ids(output.token_ids)

    def preamble(self) -> Json:
        return super().preamble() | self.token_ids(self.completion.runs[0].prompt.token_ids, "prompt_token_ids")

    def receipt(self, assessment: Assessment) -> Json:
        receipt = super().receipt(assessment)
        if self._body.prediction:  # OpenAI's rejected count is of wrong tokens that it bills, and none are billed here.
            accepted = sum(output.num_predicted_tokens for output in self.completion.outputs)
            counts = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": 0}
            receipt["usage"]["completion_tokens_details"] |= counts
        return receipt

    def openings(self) -> list[Json]:
        return [_choice(index, {"role": "assistant", "content": ""}) for index in range(self._body.n)]

    def changes(self, delta: Delta) -> list[Json]:
        choices = [_choice(delta.choice, self._change(delta.choice, *piece)) for piece in delta.pieces]
        if delta.logprobs:
            if not choices or "content" not in choices[-1]["delta"]:
                choices.append(_choice(delta.choice, {"content": ""}))
            choices[-1]["logprobs"] = self._logprobs(delta.logprobs)
        if delta.ending:
            choices.append(_choice(delta.choice, {}) | {"finish_reason": self._finish_reason(delta.ending)})
        if token_ids := self.token_ids(delta.token_ids):
            choices = choices or [_choice(delta.choice, {})]
            choices[0] |= token_ids
        return choices

    def _change(self, choice: int, block: Block, text: str) -> Json:
        if block.kind != "call":
            return {"content" if block.kind == "text" else "reasoning_content": text}
        announced = self._announced[choice]
        call: Json = {"function": {"arguments": text}}
        if block not in announced[-1:]:
            announced.append(block)
            call = call_entry(block.call_id, block.name, text)
        if self._body.uses_functions:
            return {"function_call": call["function"]}
        return {"tool_calls": [{"index": len(announced) - 1} | call]}

    def _finish_reason(self, ending: Ending | None) -> str | None:
        if ending == "calls" and self._body.uses_functions:
            return "function_call"
        return FINISH_REASONS[ending]

    def _logprobs(self, tokens: Items[ScoredToken]) -> Json | None:
        if not self._body.logprobs:
            return None
        entries = token_logprobs(tokens, self.tokenizer, names_by_id=self._body.return_tokens_as_token_ids)
        return {"content": entries, "refusal": None}


def _choice(index: int, change: Json) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}
