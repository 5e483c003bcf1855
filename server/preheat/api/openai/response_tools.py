"""The tools of a Responses request, as the plain functions that a model is shown."""

import json

from preheat.api.body import Json, JsonObject, Location, ShortList, WireModel, invalid, validated
from preheat.api.cache_markers import Markable
from preheat.api.openai.tool_choice import flat_name
from preheat.api.transcript import Transcript
from preheat.chat.calls import read_arguments

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(WireModel):
    syntax: str = ""
    definition: str = ""


class ResponseTool(Markable):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: InputFormat = InputFormat()
    tools: ShortList[JsonObject] = []

    def as_function(self, name: str) -> Json:
        if self.type == "function":
            return {"name": name, "description": self.description, "parameters": self.parameters, "strict": self.strict}
        description = self.description or ""
        if self.format.definition:
            description += f"\n\nThe input must match this {self.format.syntax} grammar:\n{self.format.definition}"
        return {"name": name, "description": description.strip(), "parameters": _FREE_TEXT}


class Toolbox:
    def __init__(self, definitions: list[Json], transcript: Transcript) -> None:
        self._transcript = transcript
        self._by_flat_name: dict[str, tuple[str | None, ResponseTool]] = {}
        self.skipped: list[str] = []
        """The types of the tools that the server itself would have to run."""
        self.offered = [each for index, each in enumerate(definitions) if self._add(each, ["tools", index], None)]
        self.additional: list[Json] = []
        """The tools that the conversation's items brought. A later response inherits them with the conversation."""

    def add_later(self, definitions: list[Json], location: Location) -> None:
        for index, definition in enumerate(definitions):
            num_tools = len(self._transcript.tools)
            self._add(definition, [*location, index], None)
            if len(self._transcript.tools) > num_tools:
                self.additional.append(definition)

    def resolve(self, name: str) -> tuple[Json, bool]:
        """A called function's name and namespace as the client knows them, and whether it takes free text."""
        namespace, tool = self._by_flat_name.get(name, (None, ResponseTool(name=name)))
        return {"name": tool.name} | ({"namespace": namespace} if namespace else {}), tool.type == "custom"

    def _add(self, definition: Json, location: Location, namespace: str | None) -> bool:
        tool = validated(ResponseTool, definition, location)
        if tool.type not in ("function", "custom", "namespace") or (namespace and tool.type == "namespace"):
            self.skipped.append(tool.type)
            return False
        if not tool.name:
            raise invalid([*location, "name"], "Field required")
        if tool.type == "namespace":
            for index, member in enumerate(tool.tools):
                self._add(member, [*location, "tools", index], tool.name)
            return True
        name = flat_name(namespace, tool.name)
        if self._by_flat_name.get(name) != (namespace, tool):  # A tool search may find a tool that is listed already.
            self._by_flat_name[name] = namespace, tool
            self._transcript.add_function(tool.as_function(name), tool, location)
        return True


def wrap_input(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def unwrap_input(arguments: str) -> str:
    """If the model did not write what it was asked for, the client gets what it did write."""
    text = (read_arguments(arguments, keeps_cut_string=True) or {}).get("input")
    return text if isinstance(text, str) else arguments
