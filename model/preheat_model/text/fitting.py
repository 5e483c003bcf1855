"""Fits conversations to a chat template, so that it drops no text and refuses no order of messages.

What a template cannot show is rewritten in a plainer shape. Probes find out at the start which rewrites it needs, so
that every turn of a conversation is rendered alike. Each prompt is checked too, and made plainer if it lacks anything.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from preheat_model.errors import TemplateError
from preheat_model.text import roles
from preheat_model.text import tools as tooling
from preheat_model.text.skeleton import Skeleton, has_text
from preheat_model.text.template import ChatTemplate, Message, Tool
from preheat_model.text.traced import Traced

Rewrite = Callable[[list[Message]], list[Message]]


def _call(call_id: str, arguments: Any) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": "probe", "arguments": arguments}}


_SYSTEM: Message = {"role": "system", "content": "probe"}
_USER: Message = {"role": "user", "content": "probe"}
_ASSISTANT: Message = {"role": "assistant", "content": "probe"}
_CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_call("call_1", {})]}
_TWO_CALLS = _CALL | {"tool_calls": [_call("call_1", {}), _call("call_2", {})]}
_RESULT: Message = {"role": "tool", "content": "probe", "tool_call_id": "call_1"}
PROBE_TOOL = tooling.complete_tool({"type": "function", "function": {"name": "probe", "description": "A tool."}})

# In the order in which they are applied, each with a conversation that shows whether a template needs it.
_REWRITES: dict[Rewrite, list[Message] | None] = {
    tooling.calls_as_text: [_USER, _CALL, _RESULT],
    tooling.stray_results_as_text: [_USER, _ASSISTANT, _RESULT],
    tooling.one_call_at_a_time: [_USER, _TWO_CALLS, _RESULT, _RESULT | {"tool_call_id": "call_2"}],
    tooling.text_before_calls: [_USER, _CALL | {"content": "probe"}, _RESULT, _ASSISTANT, _USER],
    tooling.shorten_call_ids: [_USER, _CALL, _RESULT],
    roles.merge_leading_system: [_SYSTEM, _SYSTEM, _USER],
    roles.move_later_system: [_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER],
    roles.move_all_system: [_SYSTEM, _USER],
    # Templates differ in what they count as a turn, so this is applied only once one refuses.
    roles.alternate_roles: None,
    roles.content_as_parts: [_USER],
}
_ODDLY_SPACED_ARGUMENTS = '{"key":  "value"}'


class TemplateAdapter:
    """Hands a conversation to one family's template in the shape that its models were trained on."""

    def adapt_messages(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        """Runs before the rewrites that probes find. What it adds to a text may hold control tokens."""
        return messages

    def adapt_variables(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        return variables


class _Form(NamedTuple):
    """One way to hand a conversation to the template."""

    rewrites: frozenset[Rewrite]
    tools: Literal["as_given", "completed", "as_text"]

    def adding(self, *rewrites: Rewrite) -> "_Form":
        return self._replace(rewrites=self.rewrites.union(rewrites))


class FittedTemplate:
    def __init__(
        self, template: ChatTemplate, probe_variables: Mapping[str, Any], adapter: TemplateAdapter | None = None
    ) -> None:
        self._template = template
        self._adapter = adapter or TemplateAdapter()
        self._probe_variables = probe_variables

        without_tools = self._probe_form([])
        with_tools = self._probe_form([PROBE_TOOL])
        plainest = _Form(without_tools.rewrites, "as_text").adding(roles.alternate_roles, tooling.calls_as_text)
        if self._shows(with_tools, [_USER], [PROBE_TOOL]):
            repaired = _Form(with_tools.rewrites, "completed")
        else:
            with_tools = repaired = _Form(without_tools.rewrites, "as_text")
        # By whether the request has tools, since a checkpoint may have a template for each case.
        self._forms = {
            False: [without_tools, without_tools.adding(roles.alternate_roles), plainest],
            True: [with_tools, repaired.adding(roles.alternate_roles), plainest],
        }
        self._takes_argument_text = {
            bool(tools): _ODDLY_SPACED_ARGUMENTS in self._probe_call(_ODDLY_SPACED_ARGUMENTS, tools)
            for tools in ([], [PROBE_TOOL])
        }

    def render_probe_call(self) -> str:
        """A prompt in which the tool `probe` has been called."""
        return self._probe_call({}, [PROBE_TOOL])

    def check(self, *, with_history: bool) -> None:
        """Raises `TemplateError` if the template loses or refuses the simplest of conversations."""
        messages = [_USER, _ASSISTANT, _USER] if with_history else [_USER]
        self.render(messages, [], self._probe_variables)

    def adapt_arguments(self, message: Message, *, has_tools: bool) -> Message:
        """As text, arguments are rendered as the model wrote them, which keeps their KV useful."""
        if self._takes_argument_text[has_tools]:
            return message
        return tooling.parse_arguments(message)

    def render(
        self, messages: list[Message], tools: Sequence[Tool], variables: Mapping[str, Any], *, opens_reply: bool = True
    ) -> Traced:
        errors: list[TemplateError] = []
        for form in self._forms[bool(tools)]:
            render = partial(self._render, form, variables=variables, opens_reply=opens_reply)
            try:
                rendered = render(messages, tools)
                # A template may also edit a text until no trace of it is left. The skeleton tells that from a loss.
                if not _is_all_traced(rendered, messages, tools):
                    Skeleton(messages, tools).require_shown(render)
            except TemplateError as error:
                errors.append(error)
            else:
                return rendered
        raise errors[0]

    def _render(
        self,
        form: _Form,
        messages: list[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        opens_reply: bool = True,
    ) -> Traced:
        if form.tools == "completed":
            tools = [tooling.complete_tool(tool) for tool in tools]
        elif form.tools == "as_text" and tools:
            messages = tooling.tools_as_text(messages, tools)
            tools = []
        messages = self._adapter.adapt_messages(messages, tools)
        variables = self._adapter.adapt_variables(variables)
        for rewrite in _REWRITES:
            if rewrite in form.rewrites:
                messages = rewrite(messages)
        return self._template.render(messages, tools, variables, opens_reply=opens_reply)

    def _probe_form(self, tools: list[Tool]) -> _Form:
        """From the last rewrite to the first, because each relies on those that follow it."""
        form = _Form(frozenset(), "as_given")
        for rewrite, probe in reversed(_REWRITES.items()):
            if probe and not self._shows(form, probe, tools) and self._shows(form.adding(rewrite), probe, tools):
                form = form.adding(rewrite)
        return form

    def _shows(self, form: _Form, probe: list[Message], tools: list[Tool]) -> bool:
        render = partial(self._render, form.adding(roles.alternate_roles), variables=self._probe_variables)
        try:
            Skeleton(probe, tools).require_shown(render)
        except TemplateError:
            return False
        return True

    def _probe_call(self, arguments: Any, tools: list[Tool]) -> str:
        exchange = [_USER, _CALL | {"tool_calls": [_call("call_1", arguments)]}, _RESULT]
        try:
            return self._render(self._forms[bool(tools)][0], exchange, tools, self._probe_variables)
        except TemplateError:
            return ""


def _is_all_traced(rendered: Traced, messages: list[Message], tools: Sequence[Tool]) -> bool:
    """The quick check. It asks for only one of the tools, since a list that is written whole counts as its first."""
    # This check cannot tell a message's calls apart. The probes can, but in all of them the user speaks first.
    if next((message["role"] for message in messages if message["role"] != "system"), "user") != "user":
        return False
    paths = {span.source.path for span in rendered.spans}
    for index, message in enumerate(messages):
        if has_text(message) and f"messages[{index}].content" not in paths:
            return False
        if message.get("tool_calls") and f"messages[{index}].tool_calls" not in paths:
            return False
    return not tools or "tools[0]" in paths
