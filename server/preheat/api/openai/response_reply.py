"""The reply to POST /v1/responses."""

import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from preheat.api.body import Json
from preheat.api.openai.logprobs import token_logprobs
from preheat.api.openai.response_request import RESPONSE_PREFIX, ResponseBody, without_logprobs
from preheat.api.openai.response_tools import unwrap_input
from preheat.api.replies import BlockReply
from preheat.api.usage import cache_report, cost_fields
from preheat.billing.prices import Prices
from preheat.chat.assessment import Assessment
from preheat.chat.completion import Completion
from preheat.chat.output import Block
from preheat.chat.scored_tokens import ScoredToken
from preheat.chat.served_model import ServedModel
from preheat.errors import RequestError

MAX_STORED_LOGPROBS = 100_000
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


class ResponseReply(BlockReply):
    def __init__(
        self, body: ResponseBody, completion: Completion, model: ServedModel, keep: Callable[[Json], Awaitable[None]]
    ) -> None:
        """`keep` gets the finished response, before the client does."""
        super().__init__(completion)
        self._toolbox = body.toolbox
        self._tokenizer = model.tokenizer
        self._keep = keep
        settings = body.settings(completion.prepared[0].job.sampling)
        self._started = started_response(self.id, model.name) | settings | self.caveats
        self._numbers = itertools.count()

    async def whole(self, assessment: Assessment) -> Json:
        response: Json = self._started | {
            "status": "incomplete" if self._is_cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut_short else None,
            "completed_at": None if self._is_cut_short else int(time.time()),
            "output": [self._item(*numbered) for numbered in enumerate(self.output.blocks)],
            "usage": _usage(assessment),
            "cache_report": cache_report(assessment),
        }
        stored = response
        if self.output.logprobs.num_logprobs > MAX_STORED_LOGPROBS:
            stored = response | {"output": list(map(without_logprobs, response["output"]))}
        await self._keep(stored)
        return response | {"store": stored["store"]}

    async def events(self) -> AsyncIterator[list[Json]]:
        yield [self._event("created", response=self._started), *self.keep_alive()]
        async for (delta,) in self.completion.deltas():
            yield self.block_events(delta)
        response = await self.whole(await self.completion.settle())
        yield [self._event(response["status"], response=response)]

    def keep_alive(self) -> list[Json]:
        """An event, because clients time out on a stream that has only comments."""
        return [self._event("in_progress", response=self._started)]

    def failure(self, error: RequestError) -> Json:
        return self._event("failed", response=failed_response(self._started, error))

    def open_block(self, index: int, block: Block) -> list[Json]:
        item = self._item(index, block) | {"status": "in_progress"}
        item |= {key: type(item[key])() for key in item.keys() & {"content", "arguments", "input"}}
        events = [self._event("output_item.added", output_index=index, item=item)]
        if block.kind != "call":
            part: Json = self._part(block) | {"text": ""} | ({"logprobs": []} if block.kind == "text" else {})
            events.append(self._item_event("content_part.added", index, block, part=part))
        return events

    def extend_block(self, index: int, block: Block, text: str, tokens: list[ScoredToken]) -> list[Json]:
        if block.kind == "call":
            # Free-text input is sent in one piece, once it can be unquoted.
            _, takes_text = self._toolbox.resolve(block.name)
            if takes_text:
                return []
            return [self._item_event("function_call_arguments.delta", index, block, delta=text)]
        scores = {"logprobs": token_logprobs(tokens, self._tokenizer)} if block.kind == "text" else {}
        return [self._item_event(f"{_TEXT_TYPES[block.kind]}.delta", index, block, delta=text, **scores)]

    def close_block(self, index: int, block: Block) -> list[Json]:
        item = self._item(index, block)
        endings: dict[str, Json]
        if item["type"] == "function_call":
            endings = {"function_call_arguments.done": {"name": item["name"], "arguments": item["arguments"]}}
        elif item["type"] == "custom_tool_call":
            text = item["input"]
            endings = {"custom_tool_call_input.delta": {"delta": text}, "custom_tool_call_input.done": {"input": text}}
        else:
            (part,) = item["content"]
            summary = {key: part[key] for key in part.keys() & {"text", "logprobs"}}
            endings = {f"{part['type']}.done": summary, "content_part.done": {"part": part}}
        events = [self._item_event(kind, index, block, **fields) for kind, fields in endings.items()]
        return [*events, self._event("output_item.done", output_index=index, item=item)]

    @property
    def _is_cut_short(self) -> bool:
        return self.output.ending in ("max_tokens", "context") and self.output.num_tokens > 0

    def _item(self, index: int, block: Block) -> Json:
        is_incomplete = self._is_cut_short and block is self.output.blocks[-1]
        item = {"id": self._item_id(index, block), "status": "incomplete" if is_incomplete else "completed"}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [self._part(block)]}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [self._part(block)]}
        naming, takes_text = self._toolbox.resolve(block.name)
        item |= naming | {"call_id": block.call_id}
        if takes_text:
            return {"type": "custom_tool_call", **item, "input": unwrap_input(block.text)}
        return {"type": "function_call", **item, "arguments": block.text}

    def _item_id(self, index: int, block: Block) -> str:
        """It holds the response's id, so that a later request can refer to the item alone."""
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix(RESPONSE_PREFIX)}_{index}"

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _TEXT_TYPES[block.kind], "text": block.text}
        if block.kind == "text":
            is_first = block is next(each for each in self.output.blocks if each.kind == "text")
            logprobs = token_logprobs(self.output.logprobs if is_first else (), self._tokenizer)
            part |= {"annotations": [], "logprobs": logprobs}
        return part

    def _item_event(self, kind: str, index: int, block: Block, **fields: object) -> Json:
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._item_id(index, block), output_index=index, **place, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def started_response(response_id: str, model_name: str) -> Json:
    identity = {"id": response_id, "object": "response", "created_at": int(time.time()), "model": model_name}
    unknown = dict.fromkeys(["error", "incomplete_details", "completed_at"])
    # Open Responses requires `usage` from the first event on, and OpenAI's schema does not let it be null.
    # It states no cost, so that nobody takes it for the receipt.
    usage = _token_counts(Assessment.of_nothing(Prices()))
    return identity | unknown | {"status": "in_progress", "output": [], "usage": usage}


def failed_response(started: Json, error: RequestError) -> Json:
    code = "server_error" if error.is_our_fault else "invalid_prompt"
    return started | {"status": "failed", "error": {"code": code, "message": str(error)}}


def _usage(assessment: Assessment) -> Json:
    return _token_counts(assessment) | cost_fields(assessment.receipt)


def _token_counts(assessment: Assessment) -> Json:
    receipt = assessment.receipt
    prompt = assessment.receipt.prompt
    written = {"ttl_30m_tokens": prompt.written_short, "ttl_12h_tokens": prompt.written_long}
    details = {
        "cached_tokens": prompt.cached,
        "cache_write_tokens": prompt.written,
        "cache_write_tokens_details": written,
    }
    return {
        "input_tokens": prompt.total,
        "input_tokens_details": details,
        "output_tokens": receipt.output_tokens,
        "output_tokens_details": {"reasoning_tokens": receipt.reasoning_tokens},
        "total_tokens": prompt.total + receipt.output_tokens,
    }
