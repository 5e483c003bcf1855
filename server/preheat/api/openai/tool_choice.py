"""OpenAI's `tool_choice`. Chat nests a tool's name under `function`, and Responses does not."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field

from preheat.api.body import ShortList, WireModel
from preheat.chat.request import ToolUse


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class NamedTool(WireModel):
    type: str = "function"
    name: str | None = Field(None, validation_alias=AliasChoices(AliasPath("function", "name"), "name"))
    namespace: str | None = None


class ToolChoice(NamedTool):
    mode: Literal["none", "auto", "required"] | None = Field(
        None, validation_alias=AliasChoices(AliasPath("allowed_tools", "mode"), "mode")
    )
    tools: ShortList[NamedTool] | None = Field(
        None, validation_alias=AliasChoices(AliasPath("allowed_tools", "tools"), "tools")
    )

    def neutral(self, is_parallel: bool) -> ToolUse:
        if self.mode is None and self.tools is None:
            return ToolUse("required", [flat_name(self.namespace, self.name or self.type)], is_parallel=False)
        names = (
            None if self.tools is None else [flat_name(tool.namespace, tool.name) for tool in self.tools if tool.name]
        )
        return ToolUse(self.mode or "auto", names, is_parallel)


def _as_object(choice: Any) -> Any:
    if isinstance(choice, str) and choice not in ("none", "auto", "required", "any"):
        raise ValueError("must be 'none', 'auto', 'required' or an object")
    if isinstance(choice, str):
        return {"mode": choice.replace("any", "required")}
    return choice


AnyToolChoice = Annotated[ToolChoice, BeforeValidator(_as_object, json_schema_input_type=str | ToolChoice)]
AUTO = ToolChoice.model_validate({"mode": "auto"})


class ToolChoiceField(WireModel):
    tool_choice: AnyToolChoice
