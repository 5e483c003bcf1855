"""How large the reply to one request may be, over all of its prompts and choices."""

from collections.abc import Sequence

from preheat.chat.preparation import Prepared
from preheat.chat.request import ChatRequest
from preheat.engine.messages import Token
from preheat.errors import RequestError

MAX_LOGPROBS = 2_000_000
MAX_TEXT_BYTES = 16 << 20
_BYTES_PER_TOKEN_ID = 7


class ReplyRoom:
    """What a reply may still take. It refuses a request that asks for more, before any of it is computed.

    A request with no `max_tokens` asks for no length in particular. Its reply ends where the room does.
    """

    def __init__(self, request: ChatRequest, prepared: Sequence[Prepared]) -> None:
        self._token_bytes = prepared[0].reading.tokenizer.token_bytes
        num_choices = request.num_choices
        prompt_logprobs = 0
        if request.prompt_logprobs is not None:
            num_tokens = sum(len(each.job.prompt) for each in prepared)
            prompt_logprobs = num_choices * num_tokens * (1 + request.prompt_logprobs)
        output_logprobs = 0
        top_logprobs = prepared[0].job.sampling.top_logprobs
        if top_logprobs is not None and request.max_tokens is not None:
            num_tokens = sum(each.job.max_tokens for each in prepared)
            output_logprobs = num_choices * num_tokens * (1 + top_logprobs)
        echoed_bytes = 0
        if request.echoes_prompt:
            echoed_bytes = num_choices * sum(len(each.prompt.text.encode()) for each in prepared)
        if request.returns_token_ids and request.conversation is None:  # Each choice repeats its prompt's ids.
            echoed_bytes += num_choices * sum(len(each.job.prompt) for each in prepared) * _BYTES_PER_TOKEN_ID

        if prompt_logprobs + output_logprobs > MAX_LOGPROBS:
            raise RequestError(
                f"The reply could hold {prompt_logprobs + output_logprobs:,} logprobs, and the limit is "
                f"{MAX_LOGPROBS:,}. Ask for fewer choices, tokens or top logprobs in one request.",
                code="reply_too_large",
            )
        if echoed_bytes > MAX_TEXT_BYTES:
            field = "echo" if request.echoes_prompt else "return_token_ids"
            raise RequestError(
                f"{field}: the reply would repeat {echoed_bytes:,} bytes, and the limit is {MAX_TEXT_BYTES:,}. "
                "Ask for fewer choices or prompts in one request.",
                param=field,
                code="reply_too_large",
            )
        self._logprobs_left = MAX_LOGPROBS - prompt_logprobs
        self._bytes_left = MAX_TEXT_BYTES - echoed_bytes

    def take(self, token: Token) -> bool:
        """Count a token. Returns False for the first one that does not fit, and for all after it."""
        self._bytes_left -= len(self._token_bytes(token.token_id))
        if token.logprobs:
            self._logprobs_left -= 1 + len(token.logprobs.top)
        return self._bytes_left >= 0 and self._logprobs_left >= 0
