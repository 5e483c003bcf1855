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

from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError, TemplateError, first_line
from preheat_model.text import traced

Message = dict[str, Any]
Tool = dict[str, Any]

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_DICT_ATTRIBUTES = frozenset(dir(dict))


def stored_template(checkpoint: Checkpoint) -> str:
    if checkpoint.has("chat_template.jinja"):
        return checkpoint.read_text("chat_template.jinja")
    stored = checkpoint.read_json("tokenizer_config.json", required=False).get("chat_template")
    if isinstance(stored, list):
        stored = next((entry["template"] for entry in stored if entry["name"] == "default"), None)
    return stored or CHATML


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source, self._named_tokens = source, named_tokens
        environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        environment.filters |= {"tojson": _to_json, "string": _to_text, "join": _join}
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"The chat template is not valid Jinja (line {error.lineno}: {error.message}).") from None

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        *,
        opens_reply: bool = True,
    ) -> traced.Traced:
        fixed = {
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": opens_reply,
            **self._named_tokens,
        }
        try:
            text = self._template.render({"documents": None, **variables, **fixed})
        except Exception as error:  # a template is a program, and may fail in any way
            raise TemplateError(f"The model's chat template refused the messages: {first_line(error)}") from None
        assert isinstance(text, traced.Traced)
        return text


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
        """The sandbox would come to the same for `message.role`, but by way of an exception."""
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
    return value if isinstance(value, str) else traced.describe(str(value), value)


@jinja2.pass_environment
def _join(environment: jinja2.Environment, items: Any, d: str = "", attribute: str | None = None) -> str:
    return traced.join(map(make_attrgetter(environment, attribute), items), str(d))


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
