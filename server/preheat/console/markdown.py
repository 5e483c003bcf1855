"""Renders a reply's Markdown. A model can be led to write anything, so no markup or address of its own is trusted."""

from collections.abc import Sequence
from html import escape

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict

MAX_CHARACTERS = 100_000
_MAX_TABLE_CELLS = 50_000
_LINK_SCHEMES = ("http://", "https://", "mailto:")
_LINK_ATTRIBUTES = 'target="_blank" rel="noopener noreferrer"'


class _Renderer(RendererHTML):
    def link_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        return f'<a href="{escape(str(tokens[idx].attrs["href"]))}" {_LINK_ATTRIBUTES}>'

    def image(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """As a link, since loading an image would send its address, with whatever that holds, to another server."""
        label = escape(f"Image: {tokens[idx].content or 'untitled'}")
        address = escape(str(tokens[idx].attrs["src"]))
        return f'<a href="{address}" {_LINK_ATTRIBUTES}>{label}</a>'

    def th_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """The page's security policy forbids `style`, so a column's alignment becomes a class."""
        cell = tokens[idx]
        if style := cell.attrs.pop("style", None):
            cell.attrSet("class", str(style).replace("text-align:", "align-"))
        return self.renderToken(tokens, idx, options, env)

    td_open = th_open


class _Parser(MarkdownIt):
    def __init__(self, *, has_tables: bool) -> None:
        super().__init__("commonmark", {"html": False, "breaks": True}, renderer_cls=_Renderer)
        self.enable("strikethrough")
        # One long address, defined once and cited often, would make a short text into gigabytes.
        self.disable("reference")
        if has_tables:
            self.enable("table")

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(_LINK_SCHEMES)


def render_markdown(text: str) -> str:
    # Short rows are padded to the width of their table, so a few characters can stand for very many cells.
    lines = text.splitlines()
    most_cells = len(lines) * max((line.count("|") for line in lines), default=0)
    html: str = _Parser(has_tables=most_cells <= _MAX_TABLE_CELLS).render(text)
    return html
