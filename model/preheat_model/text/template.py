"""Runs a checkpoint's Jinja chat template in a sandbox, as `transformers` does, on traced text."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import make_attrgetter
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from preheat_model.errors import LoadError, TemplateError, first_line
from preheat_model.text import traced

Message = dict[str, Any]
Tool = dict[str, Any]

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
REASONING_FIELDS = ("reasoning_content", "thinking")
"""The names under which templates look for a message's reasoning."""

_DICT_ATTRIBUTES = frozenset(dir(dict))


class ChatTemplate:
    """Where templates have names, `tool_use` serves the requests that have tools, and `default` the others."""

    def __init__(self, source: str | Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        by_name = {"default": source} if isinstance(source, str) else source
        default = by_name.get("default") or CHATML
        tool_use = by_name.get("tool_use")
        self._sources = [default, tool_use or ""]
        self._named_tokens = named_tokens
        self._default = _compile(default)
        self._tool_use = _compile(tool_use) if tool_use else self._default

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._sources)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        *,
        opens_reply: bool = True,
    ) -> traced.Traced:
        template = self._tool_use if tools else self._default
        fixed = {
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": opens_reply,
            **self._named_tokens,
        }
        context = {"documents": None, **variables, **fixed}
        try:
            try:
                text = template.render(context)
            except TypeError:
                # A template that was written for tool use may loop over the tools without asking if there are any.
                text = template.render(context | {"tools": tools})
        except Exception as error:  # A template is a program, and may fail in any way.
            raise TemplateError(f"The model's chat template refused the messages: {first_line(error)}") from None
        assert isinstance(text, traced.Traced)
        return text


def _compile(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    # Nothing is escaped here, so `safe` would only cost a text its trace.
    environment.filters |= {"tojson": _to_json, "string": _to_text, "safe": _to_text, "join": _join}
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise LoadError(f"The chat template is not valid Jinja (line {error.lineno}: {error.message}).") from None


class _TracingGenerator(CodeGenerator):
    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:
        """Compile `a ~ b` to the environment's `concat`."""
        self.write("environment.concat(map(str, ")
        self.visit(nodes.Tuple(node.nodes, "load"), frame)
        self.write("))")


class _Environment(ImmutableSandboxedEnvironment):
    code_generator_class = _TracingGenerator
    concat = staticmethod(traced.concat)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A shortcut for `message.role`. The sandbox would give the same, but only after catching an exception."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it only passes its body through."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return traced.describe(text, value)


def _to_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return traced.describe(str(value), value)


@jinja2.pass_environment
def _join(environment: jinja2.Environment, items: Any, d: str = "", attribute: str | None = None) -> str:
    return traced.join(map(make_attrgetter(environment, attribute), items), str(d))


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
