"""Reads a caller's own grammar, in llama.cpp's GBNF or in Lark."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from preheat_model.errors import GrammarError, first_line
from preheat_model.sampling.grammar_check import check_grammar

_MAX_GBNF_BYTES = 256 << 10
_MAX_GBNF_RULES = 2048  # The converter's time grows with the square of their number.
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_GBNF_PIECE = re.compile(r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|#.*|[\w-]+|\.')
_GBNF_CHARACTER = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00[01][0-9a-fA-F]{5})|\\.|([&~\x00-\x1f])")
_UNSUPPORTED_OPTION = re.compile(r"^[ \t]*[?!]?[\w-]+\[[^\]\n]*\b(stop|max_tokens|temperature)[ \t]*=", re.MULTILINE)


def as_lark(grammar: str) -> str:
    """A whole grammar that has been checked."""
    grammar = grammar.removeprefix("\ufeff")  # It is often a file's text, and Windows starts that with a mark.
    if _GBNF_RULE.search(grammar):
        return _converted(grammar)
    # Speculative decoding rolls a grammar back, which llguidance cannot do over these.
    if option := _UNSUPPORTED_OPTION.search(grammar):
        raise GrammarError(f"the rule option `{option[1]}` is not supported")
    if grammar.lstrip().startswith("{"):
        raise GrammarError("it must be GBNF or Lark, and a JSON schema belongs in `response_format`")
    check_grammar(grammar)
    return grammar


def _converted(gbnf: str) -> str:
    if len(gbnf) > _MAX_GBNF_BYTES or gbnf.count("::=") > _MAX_GBNF_RULES:
        raise GrammarError(f"GBNF may have at most {_MAX_GBNF_RULES:,} rules, in 256 KiB")
    names = {"root": "root"}
    try:
        lark = gbnf_to_lark(_GBNF_PIECE.sub(lambda piece: _mended(piece[0], names), gbnf))
    except Exception as error:  # The library raises nothing narrower.
        message = re.sub(r"\br\d+x", "", first_line(error))
        raise GrammarError(f"it is not valid GBNF: {message}") from None
    # Lark's lexer never goes back, and GBNF has no lexer. As one terminal, a grammar means the same in both.
    as_terminal = re.sub("^start:", "start: ROOT\nROOT:", lark, count=1, flags=re.MULTILINE)
    try:
        check_grammar(as_terminal)
    except GrammarError:  # A terminal cannot be recursive.
        check_grammar(lark)
        return lark
    return as_terminal


def _mended(piece: str, names: dict[str, str]) -> str:
    """Rewrite what the converter gets wrong: a dot, some characters, and names that Lark would confuse."""
    if piece == ".":
        return r'([^\n] | "\n")'
    if piece[0] in '"[':
        return _GBNF_CHARACTER.sub(_spelled, piece)
    if piece[0] == "#" or piece.isdigit():
        return piece
    return names.setdefault(piece, f"r{len(names)}x{piece}")


def _spelled(character: re.Match[str]) -> str:
    numbered, troublesome = character.groups()
    if not (numbered or troublesome):
        return character[0]
    code = int(numbered[1:], 16) if numbered else ord(troublesome)
    if 0xD800 <= code <= 0xDFFF:
        raise ValueError(f"{character[0]} is not a character")
    return chr(code) if code >= 0x80 else f"\\x{code:02x}"
