"""The reply to POST /v1/chat/completions, whole or as a stream."""

import secrets
import time
from typing import Any

from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from preheat.api.openai.chat_request import ChatBody
from preheat.api.openai.errors import error_body, error_response
from preheat.api.openai.usage import assessment_fields
from preheat.api.responses import EventStream
from preheat.chat.completion import Completion
from preheat.chat.output import Delta
from preheat.chat.served_model import ServedModel
from preheat.errors import RequestError

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity


class ChatReply:
    def __init__(self, body: ChatBody, completion: Completion, model: ServedModel) -> None:
        self._body, self._completion, self._tokenizer = body, completion, model.tokenizer
        self._id = f"chatcmpl-{secrets.token_hex(12)}"
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope: Json = {"id": self._id, "object": kind, "created": int(time.time()), "model": model.name}
        if body.stream and body.stream_options.include_usage:
            self._envelope["usage"] = None

    async def whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        by_choice: list[list[Delta]] = [[] for _ in range(self._body.n)]
        try:
            async for deltas in self._completion.deltas():
                for delta in deltas:
                    by_choice[delta.choice].append(delta)
        except RequestError as error:
            response = error_response(error)
        else:
            choices = list(map(self._whole_choice, by_choice))
            response = JSONResponse(
                self._envelope | {"choices": choices} | assessment_fields(await self._completion.settle())
            )
        response.headers["x-request-id"] = self._id
        self._completion.close()
        await response(scope, receive, send)

    async def streamed(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = EventStream(send)
        await stream.open(self._id)
        await stream.write([self._chunk(index, {"role": "assistant", "content": ""}) for index in range(self._body.n)])
        try:
            async for deltas in self._completion.deltas():
                await stream.write([chunk for delta in deltas for chunk in self._chunks(delta)])
        except RequestError as error:
            ending = [error_body(error)]
        else:
            receipt = assessment_fields(await self._completion.settle())
            ending = [self._envelope | {"choices": []} | receipt] if "usage" in self._envelope else []
        self._completion.close()
        await stream.write(ending)
        await stream.close(b"[DONE]")

    def _whole_choice(self, deltas: list[Delta]) -> Json:
        message = {"role": "assistant", "content": "".join(delta.content for delta in deltas), "refusal": None}
        if reasoning := "".join(delta.reasoning for delta in deltas):
            message["reasoning_content"] = reasoning
        last = deltas[-1]
        logprobs = self._logprobs(deltas)
        return {"index": last.choice, "message": message, "logprobs": logprobs, "finish_reason": last.finish_reason}

    def _chunks(self, delta: Delta) -> list[Json]:
        chunks = []
        if delta.reasoning:
            chunks.append(self._chunk(delta.choice, {"reasoning_content": delta.reasoning}))
        if delta.content or delta.logprobs:
            chunks.append(self._chunk(delta.choice, {"content": delta.content}, logprobs=self._logprobs([delta])))
        if delta.finish_reason:
            chunks.append(self._chunk(delta.choice, {}, finish_reason=delta.finish_reason))
        return chunks

    def _chunk(
        self, index: int, delta: Json, *, logprobs: Json | None = None, finish_reason: str | None = None
    ) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return self._envelope | {"choices": [choice]}

    def _logprobs(self, deltas: list[Delta]) -> Json | None:
        if not self._body.logprobs:
            return None
        content = [
            self._scored(token_id, scores.drawn) | {"top_logprobs": [self._scored(*rival) for rival in scores.top]}
            for delta in deltas
            for token_id, scores in delta.logprobs
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token_id: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token_id)
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": list(data)}
