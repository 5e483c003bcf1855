"""Between text and tokens, in vLLM's and llama.cpp's shapes, and what the console shows of tokens."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from preheat.api.access import key_of
from preheat.api.body import Json, ShortList, WireModel, documented, invalid, parse_body, read_body
from preheat.api.gateway import Gateway
from preheat.api.json_writer import json_response, lazy_map
from preheat.api.lookups import answer_lookup
from preheat.api.openai.chat_request import ChatBody, Message
from preheat.api.transcript import MAX_MESSAGES
from preheat.chat.lexicon import require_token_ids
from preheat.chat.preparation import Preparer
from preheat.chat.reply_limits import MAX_TEXT_BYTES
from preheat.chat.request import ChatRequest
from preheat.chat.served_model import ServedModel
from preheat.chat.service import MAX_COUNTED_TOKENS
from preheat.errors import RequestError
from preheat.thread_pools import pool_for
from preheat_model.text.prompt import Prompt, RawPrompt

MAX_EXPLAINED_CHARACTERS = 20_000


class TokenizeBody(ChatBody):
    """One of `prompt`, `content` and `messages`."""

    messages: list[Message] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    content: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def neutral(self, tenant: str) -> ChatRequest:
        if self.messages:
            return super().neutral(tenant)
        if self.prompt is not None:
            source = RawPrompt(self.prompt, "prompt", self.add_special_tokens)
        elif self.content is not None:
            source = RawPrompt(self.content, "content", self.add_special, self.parse_special)
        else:
            raise invalid(["prompt"], "Field required, unless there is `content` or `messages`")
        return ChatRequest(prompts=[source], **self.common_options(tenant, None))


class DetokenizeBody(WireModel):
    tokens: list[int] = Field(max_length=MAX_COUNTED_TOKENS, fail_fast=True)


class ExplainBody(WireModel):
    text: str = Field(description=f"Up to {MAX_EXPLAINED_CHARACTERS:,} characters.")


class DescribeBody(WireModel):
    prompt: str | None = Field(None, description="Read as a completion reads it. Without it, `tokens` are described.")
    tokens: ShortList[int] = []


def token_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()
    service = gateway.service
    model = gateway.service.model

    async def answer(request: Request, work: Callable[[bytes], Json]) -> Response:
        service.accounts.limiter.take(key_of(request), "requests", 1)
        data = await read_body(request)
        return await pool_for(len(data)).run(lambda: json_response(work(data)))

    @router.post("/tokenize", openapi_extra=documented(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        max_context = service.engine.require_info().max_context

        def work(data: bytes) -> Json:
            body = parse_body(data, TokenizeBody)
            token_ids = _render(model, body.neutral(key_of(request).tenant), MAX_COUNTED_TOKENS).token_ids
            if body.with_pieces:
                tokens = lazy_map(partial(_piece, model), token_ids)
            else:
                tokens = token_ids.tolist()
            names = lazy_map(model.tokenizer.name_of, token_ids) if body.return_token_strs else None
            return {"tokens": tokens, "count": len(token_ids), "max_model_len": max_context, "token_strs": names}

        return await answer(request, work)

    @router.post("/detokenize", openapi_extra=documented(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        def work(data: bytes) -> Json:
            token_ids = parse_body(data, DetokenizeBody).tokens
            model.lexicon.check(token_ids, "tokens")
            if (size := model.tokenizer.count_bytes(token_ids)) > MAX_TEXT_BYTES:
                message = f"tokens: they spell {size:,} bytes of text, and the limit is {MAX_TEXT_BYTES:,}."
                raise RequestError(message, param="tokens", code="reply_too_large")
            return dict.fromkeys(["prompt", "content"], model.lexicon.text_of(token_ids))

        return await answer(request, work)

    @router.post("/tokens/explain", openapi_extra=documented(ExplainBody))
    async def explain_tokens(request: Request) -> Response:
        """The tokens of a text, each with the merges that build it."""

        def work(data: bytes) -> Json:
            text = parse_body(data, ExplainBody).text
            if len(text) > MAX_EXPLAINED_CHARACTERS:
                message = (
                    f"The text has {len(text):,} characters, and at most {MAX_EXPLAINED_CHARACTERS:,} can be explained."
                    " `preheat tokens count` counts a longer one."
                )
                raise RequestError(message, param="text")
            tokens = model.lexicon.explain(model.lexicon.tokens_of(text))
            return {"tokens": tokens, "piece_texts": model.lexicon.piece_texts(tokens)}

        return await answer_lookup(request, work)

    @router.post("/tokens/describe", openapi_extra=documented(DescribeBody))
    async def describe_tokens(request: Request) -> Response:
        """The text, name and bytes of each token."""
        max_context = service.engine.require_info().max_context

        def work(data: bytes) -> Json:
            body = parse_body(data, DescribeBody)
            token_ids = body.tokens
            require_token_ids(token_ids, model.vocab_size, "tokens")
            if body.prompt is not None:
                raw = TokenizeBody.model_validate({"prompt": body.prompt}).neutral(key_of(request).tenant)
                token_ids = _render(model, raw, max_context).token_ids.tolist()
            return {"tokens": lazy_map(model.lexicon.describe, token_ids)}

        return await answer_lookup(request, work)

    @router.post("/tokens/sources", openapi_extra=documented(ChatBody))
    async def trace_tokens(request: Request) -> Response:
        """A chat request's rendered prompt: each token's text, and the field and offset that it came from."""
        max_context = service.engine.require_info().max_context

        def work(data: bytes) -> Json:
            chat = parse_body(data, ChatBody).neutral(key_of(request).tenant)
            return _sources(_render(model, chat, max_context))

        return await answer_lookup(request, work)

    @router.get("/tokens/{token_id}")
    async def locate_token(
        request: Request, token_id: int, neighbours: Annotated[int, Query(ge=0, le=100)] = 12
    ) -> Response:
        """A token's embedding, and its nearest neighbours."""
        if service.engine.config.random_weights:
            raise RequestError("This server runs on random weights, so its embeddings mean nothing.")
        return await answer_lookup(request, lambda _: model.lexicon.locate(token_id, neighbours))

    return router


def _render(model: ServedModel, request: ChatRequest, max_tokens: int) -> Prompt:
    return Preparer(model, request, max_tokens).render(request.prompts[0])


def _piece(model: ServedModel, token_id: int) -> Json:
    data = model.tokenizer.token_bytes(token_id)
    try:
        return {"id": token_id, "piece": data.decode()}
    except UnicodeError:
        return {"id": token_id, "piece": list(data)}


def _sources(prompt: Prompt) -> Json:
    """A character of several tokens goes to the first of them."""
    edges = [0, *prompt.offsets[:, 1].tolist()]

    def describe(index: int) -> Json:
        source, offset = prompt.source_of(index)
        text = prompt.text[edges[index] : edges[index + 1]]
        return {"text": text, "source": source.kind, "path": source.path, "offset": offset}

    return {"tokens": lazy_map(describe, range(len(prompt.token_ids)))}
