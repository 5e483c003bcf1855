"""The reply to POST /v1/messages."""

from collections.abc import AsyncIterator

from preheat.api.body import Json
from preheat.api.errors import anthropic_error
from preheat.api.replies import BlockReply
from preheat.api.usage import cache_report, cost_fields
from preheat.billing.receipt import Receipt
from preheat.chat.assessment import Assessment
from preheat.chat.calls import read_arguments
from preheat.chat.completion import Completion
from preheat.chat.output import Block, Ending
from preheat.chat.scored_tokens import ScoredToken
from preheat.chat.served_model import ServedModel
from preheat.errors import RequestError

_STOP_REASONS: dict[Ending | None, str] = {
    "stop": "end_turn",
    "stop_string": "stop_sequence",
    "calls": "tool_use",
    "max_tokens": "max_tokens",
    "context": "model_context_window_exceeded",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(self, completion: Completion, model: ServedModel) -> None:
        super().__init__(completion)
        self._envelope: Json = {"id": self.id, "type": "message", "role": "assistant", "model": model.name}
        self._envelope |= self.caveats

    async def whole(self, assessment: Assessment) -> Json:
        content = [_content(block, block.text) for block in self.output.blocks]
        receipt = {"usage": _usage(assessment.receipt), "cache_report": cache_report(assessment)}
        return self._envelope | {"content": content} | self._stop() | receipt

    async def events(self) -> AsyncIterator[list[Json]]:
        has_started = False
        async for (delta,) in self.completion.deltas():
            if not has_started:  # Only now is it known what was cached and pinned.
                has_started = True
                yield [{"type": "message_start", "message": self._opening(await self.completion.assessment())}]
            yield self.block_events(delta)
        usage = _usage((await self.completion.settle()).receipt)
        yield [{"type": "message_delta", "delta": self._stop(), "usage": usage}, {"type": "message_stop"}]

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def failure(self, error: RequestError) -> Json:
        return anthropic_error(error)

    def open_block(self, index: int, block: Block) -> list[Json]:
        content = _content(block, "") | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": index, "content_block": content}]

    def extend_block(self, index: int, block: Block, text: str, tokens: list[ScoredToken]) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [_delta(index, {"type": kind, key: text})]

    def close_block(self, index: int, block: Block) -> list[Json]:
        signing = [_delta(index, {"type": "signature_delta", "signature": block.id})] * (block.kind == "reasoning")
        return [*signing, {"type": "content_block_stop", "index": index}]

    def _opening(self, assessment: Assessment) -> Json:
        """The stream's first event. It leaves out the cost, which the SDK would keep as the final one."""
        message: Json = self._envelope | {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _input_usage(assessment.receipt) | {"output_tokens": 0}
        return message | {"usage": usage, "cache_report": cache_report(assessment)}

    def _stop(self) -> Json:
        ending = self.output.ending
        return {
            "stop_reason": _STOP_REASONS[ending],
            "stop_sequence": self.output.stop_string if ending == "stop_string" else None,
        }


def _delta(index: int, change: Json) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": change}


def _content(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":  # Clients need a signature to send back, and nothing checks it.
        return {"type": "thinking", "thinking": text, "signature": block.id}
    if (arguments := read_arguments(text)) is None:  # An empty object would run the tool with its defaults.
        arguments = {"invalid_json": text}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _input_usage(receipt: Receipt) -> Json:
    prompt = receipt.prompt
    return {
        "input_tokens": prompt.plain,
        "cache_read_input_tokens": prompt.cached,
        "cache_creation_input_tokens": prompt.written,
        "cache_creation": {
            "ephemeral_5m_input_tokens": prompt.written_short,
            "ephemeral_1h_input_tokens": prompt.written_long,
        },
    }


def _usage(receipt: Receipt) -> Json:
    output = {
        "output_tokens": receipt.output_tokens,
        "output_tokens_details": {"thinking_tokens": receipt.reasoning_tokens},
    }
    return _input_usage(receipt) | output | cost_fields(receipt)
