from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from pydantic import Field

from preheat.api.access import CONSOLE_FILES
from preheat.api.body import Json, WireModel, parse_body
from preheat.api.lookups import answer_lookup
from preheat.console.markdown import MAX_CHARACTERS, render_markdown
from preheat.errors import NotFoundError

_FILES = {file.name: file for file in Path(__file__).with_name("static").iterdir()}
_HEADERS = {
    # Nothing comes from elsewhere, and no text can run as a script.
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class MarkdownBody(WireModel):
    text: str = Field(max_length=MAX_CHARACTERS)


def add_console(app: FastAPI) -> None:
    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def show_page() -> Response:
        return await send_file("index.html")

    @app.get(CONSOLE_FILES + "{name}", include_in_schema=False)
    async def send_file(name: str) -> Response:
        if name not in _FILES:
            raise NotFoundError("The console has no such file.")
        return FileResponse(_FILES[name], headers=_HEADERS)

    # It stands outside the console's folder, since the files there need no key.
    @app.post("/markdown", include_in_schema=False)
    async def render_reply(request: Request) -> Response:
        def work(data: bytes) -> Json:
            return {"html": render_markdown(parse_body(data, MarkdownBody).text)}

        return await answer_lookup(request, work)
