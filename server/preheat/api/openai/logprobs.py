from collections.abc import Iterable

from preheat.api.body import Json
from preheat.chat.output import ScoredToken
from preheat_model.text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity


def token_logprobs(tokens: Iterable[ScoredToken], tokenizer: Tokenizer) -> list[Json]:
    """As Chat Completions and Responses list them."""

    def entry(token_id: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token_id)
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(data)}

    return [
        entry(token_id, scores.drawn) | {"top_logprobs": [entry(*rival) for rival in scores.top]}
        for token_id, scores in tokens
    ]
