from preheat.api.body import Json
from preheat.api.json_writer import Items, LazyList, lazy_map
from preheat.chat.scored_tokens import ScoredToken
from preheat_model.text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity.


def id_name(token_id: int) -> str:
    """vLLM's name for a token, with `return_tokens_as_token_ids`."""
    return f"token_id:{token_id}"


def token_logprobs(
    tokens: Items[ScoredToken], tokenizer: Tokenizer, *, names_by_id: bool = False
) -> list[Json] | LazyList:
    """The tokens' logprobs, in the shape of Chat Completions and Responses."""

    def entry(token_id: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token_id)
        name = id_name(token_id) if names_by_id else data.decode(errors="replace")
        return {"token": name, "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(data)}

    def with_top_logprobs(token: ScoredToken) -> Json:
        top = [entry(*candidate) for candidate in token.logprobs.top]
        return entry(token.token_id, token.logprobs.drawn) | {"top_logprobs": top}

    return lazy_map(with_top_logprobs, tokens)
