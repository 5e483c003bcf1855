"""A format's markers, as one tokenizer has them."""

from collections.abc import Iterable

from preheat.chat.json_rules import literal
from preheat.engine.thinking import TokenPattern
from preheat_model.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"


class Markers:
    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str]) -> None:
        self.tokenizer = tokenizer
        self.ids = {marker: token_id for marker in markers if (token_id := tokenizer.control_id(marker)) is not None}
        """Of those that are tokens. The model spells the others."""
        self.by_id = {token_id: marker for marker, token_id in self.ids.items()}

    def rule(self, *pieces: str) -> str:
        """Lark for markers and texts, one after another."""
        return " ".join(f"<[{self.ids[piece]}]>" if piece in self.ids else literal(piece) for piece in pieces if piece)

    def encode(self, *pieces: str) -> tuple[int, ...]:
        token_ids: list[int] = []
        for piece in pieces:
            if piece in self.ids:
                token_ids.append(self.ids[piece])
            else:
                token_ids += self.tokenizer.encode_runs([(piece, True)])[0].token_ids
        return tuple(token_ids)

    def pattern(self, marker: str) -> TokenPattern:
        """The first and the last token of a spelled marker may have merged with their neighbours."""
        token_ids = self.encode(marker)
        pattern = [frozenset([token_id]) for token_id in token_ids]
        if marker not in self.ids:
            for edge in (0, -1):
                text = self.tokenizer.token_bytes(token_ids[edge]).decode()
                pattern[edge] = frozenset(self.tokenizer.tokens_holding(text))
        return tuple(pattern)


def any_token_except(token_ids: Iterable[int]) -> str:
    return f"<[^{','.join(map(str, sorted(set(token_ids))))}]>"


def lacking(text: str) -> str:
    """A Lark terminal for any text that does not contain this one."""
    return f"~({ANY_TEXT} {literal(text)} {ANY_TEXT})"
