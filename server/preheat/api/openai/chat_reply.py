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
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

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
        scores, reason = self._logprobs(output.logprobs), self._finish_reason(output.ending)
        return {"index": index, "message": message, "logprobs": scores, "finish_reason": reason}

    def receipt(self, assessment: Assessment) -> Json:
        receipt = super().receipt(assessment)
        if self._body.prediction:  # OpenAI's second count is of wrong tokens that it bills, and none are billed here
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
        return "function_call" if ending == "calls" and self._body.uses_functions else FINISH_REASONS[ending]

    def _logprobs(self, tokens: Items[ScoredToken]) -> Json | None:
        return {"content": token_logprobs(tokens, self.tokenizer), "refusal": None} if self._body.logprobs else None


def _choice(index: int, change: Json) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}
