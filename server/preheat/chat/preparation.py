"""Checks a request against the model, and makes of each prompt a job and a way to read its replies."""

import secrets
from array import array
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from preheat.chat.formats.parts.reply import Expectation, Thinking
from preheat.chat.grammar import Grammar, reply_grammar
from preheat.chat.lexicon import require_token_ids
from preheat.chat.parser import Reading
from preheat.chat.prompt_limits import MAX_PROMPT_CHARACTERS, MAX_PROMPT_TOKENS, texts_of, too_much_prompt
from preheat.chat.request import ChatRequest
from preheat.chat.served_model import ServedModel
from preheat.engine.messages import Job
from preheat.engine.thinking import ThinkingBudget
from preheat.errors import ContextLengthError, RequestError
from preheat_model.errors import PromptTooLongError, TemplateError
from preheat_model.sampling.params import SamplingParams
from preheat_model.text.prompt import LONG_CHARACTERS_PER_TOKEN, Conversation, Prompt, RawPrompt
from preheat_model.text.slicing import encode_in_slices
from preheat_model.text.truncation import truncate

_MAX_TOKENS_TO_TRUNCATE = 1 << 20


class Prepared(NamedTuple):
    prompt: Prompt
    job: Job
    reading: Reading


class Preparer:
    """A long prompt or a large schema takes a while, so use this in a thread."""

    def __init__(self, model: ServedModel, request: ChatRequest, max_context: int) -> None:
        self._model = model
        self._request = request
        self._max_context = max_context

    def prepare(self) -> list[Prepared]:
        request = self._request
        model = self._model
        sampling = self._sampling()
        self._check_token_ids(request.stop_token_ids, "stop_token_ids")
        self._check_token_ids(request.allowed_token_ids, "allowed_token_ids")
        banned = frozenset[int]()
        for path, token_ids in request.banned_token_ids.items():
            self._check_token_ids(token_ids, path)
            banned |= frozenset(token_ids)
        if request.forbids_calls:
            banned |= model.reply_format.call_token_ids or frozenset()
        token_filter = model.token_filters.build(request)

        prepared: list[Prepared] = []
        grammar = None
        num_tokens = 0
        num_characters = 0
        for source in request.prompts:
            prompt = self.render(source)
            if not prompt.token_ids:
                path = source.path if isinstance(source, RawPrompt) else "messages"
                raise RequestError(f"{path}: the prompt is empty.", param=path)
            if isinstance(source, RawPrompt):  # They come in batches, and token ids have only now become text.
                num_tokens += len(prompt.token_ids)
                num_characters += len(prompt.text)
                if num_tokens > MAX_PROMPT_TOKENS:
                    raise too_much_prompt(MAX_PROMPT_TOKENS, "tokens", source.path)
                if num_characters > MAX_PROMPT_CHARACTERS:
                    raise too_much_prompt(MAX_PROMPT_CHARACTERS, "characters", source.path)
            room = self._max_context - len(prompt.token_ids)
            reading = self._reading(source, prompt, room)
            if not prepared and (grammar := self._grammar(reading)):
                reading = replace(reading, relaxations=grammar.relaxations)
            # Under a grammar there comes a point where nothing else can follow.
            if request.ignore_eos and not grammar:
                endings: frozenset[int] = frozenset()
            else:
                endings = model.stop_token_ids
            job = Job(
                prompt=prompt.token_ids,
                max_tokens=room if request.max_tokens is None else min(request.max_tokens, room),
                min_tokens=request.min_tokens,
                sampling=sampling,
                scope=request.scope,
                num_choices=request.num_choices,
                stop_token_ids=endings | frozenset(request.stop_token_ids),
                banned_token_ids=banned,
                token_filter=token_filter,
                grammar=grammar.text if grammar else None,
                thinking_budget=self._thinking_budget(reading.expected.thinking),
                prediction=self._prediction(room),
                prompt_logprobs=request.prompt_logprobs,
            )
            prepared.append(Prepared(prompt, job, reading))
        return prepared

    def render(self, source: Conversation | RawPrompt) -> Prompt:
        if (truncation := self._request.truncation) is None:
            return self._render_whole(source, self._max_context - 1)
        num_kept = truncation.max_tokens or self._max_context - max(self._request.max_tokens or 0, 1)
        if num_kept < 1:
            message = "truncate_prompt_tokens: the reply's limit leaves no room for a prompt in the context."
            raise RequestError(message, param="truncate_prompt_tokens")
        if num_kept >= self._max_context:  # A prompt that is long enough to be cut would still not fit.
            return self._render_whole(source, self._max_context - 1)
        return truncate(self._render_whole(source, _MAX_TOKENS_TO_TRUNCATE), num_kept, truncation.side)

    def _render_whole(self, source: Conversation | RawPrompt, max_tokens: int) -> Prompt:
        if isinstance(source, Conversation):
            path = self._request.origins.get("messages", "messages")
        else:
            path = source.path
            if not isinstance(source.content, str):
                self._check_token_ids(source.content, path)
                fits = len(source.content) <= max_tokens
                if fits and self._model.tokenizer.count_bytes(source.content) > MAX_PROMPT_CHARACTERS:
                    raise too_much_prompt(MAX_PROMPT_CHARACTERS, "characters", path)
        try:
            if self._request.num_characters > MAX_PROMPT_CHARACTERS:
                self._require_context_for(source)
                raise too_much_prompt(MAX_PROMPT_CHARACTERS, "characters", path)
            scope = self._request.scope
            owner = scope if scope.uses_cache else None
            return self._model.prompts.build(source, owner=owner, max_tokens=max_tokens)
        except PromptTooLongError as error:
            raise ContextLengthError(error, self._max_context, path) from None
        except TemplateError as error:
            raise RequestError(str(error), param=path) from None

    def _require_context_for(self, source: Conversation | RawPrompt) -> None:
        """Clients shorten a history when they hear of the context, so that is the better reason to give."""
        runs = []
        room = MAX_PROMPT_CHARACTERS
        for text in texts_of([source]):
            runs.append((text[:room], False))
            room = max(room - len(text), 0)
        encoded = encode_in_slices(self._model.tokenizer, runs, self._max_context)
        if (num_tokens := sum(len(run.token_ids) for run in encoded)) > self._max_context:
            raise PromptTooLongError(num_tokens, exact=False)

    def _grammar(self, reading: Reading) -> Grammar | None:
        grammar = reply_grammar(self._request, self._model, reading)
        if grammar and self._request.allowed_token_ids:  # The two could leave no token to draw.
            message = "allowed_token_ids: cannot be combined with structured output, or with strict or forced calls."
            raise RequestError(message, param="allowed_token_ids")
        return grammar

    def _sampling(self) -> SamplingParams:
        request = self._request
        sampling = replace(self._model.sampling_defaults, **{"seed": secrets.randbits(63), **request.sampling})
        self._check_token_ids(sampling.logit_bias, "logit_bias")
        if sampling.dry:
            breaker_ids = frozenset[int]().union(*map(self._model.tokens_holding, request.dry_breakers))
            sampling = replace(sampling, dry=sampling.dry._replace(breaker_ids=breaker_ids))
        return sampling

    def _prediction(self, room: int) -> "array[int] | None":
        text = self._request.prediction[: LONG_CHARACTERS_PER_TOKEN * room]  # The reply has no room for the rest.
        if text:
            return encode_in_slices(self._model.tokenizer, [(text, True)])[0].token_ids
        return None

    def _check_token_ids(self, token_ids: Collection[int], path: str) -> None:
        require_token_ids(token_ids, self._model.vocab_size, path)

    def _reading(self, source: Conversation | RawPrompt, prompt: Prompt, room: int) -> Reading:
        request = self._request
        model = self._model
        reading = Reading(
            tokenizer=model.tokenizer,
            stops=request.stop,
            display=request.display,
            min_tokens=request.min_tokens,
            limit="context" if request.max_tokens is None or request.max_tokens > room else "max_tokens",
        )
        if isinstance(source, RawPrompt):
            return replace(reading, expected=Expectation(continues_text=True), scores_stop_token=True)
        continues_text = (
            bool(prompt.spans) and prompt.spans[-1].stop == len(prompt.text) and source.ending == "open_message"
        )
        expected = Expectation(
            thinking=self._thinking(prompt, continues_text),
            continues_text=continues_text,
            reasons_inline=request.display.reasoning == "inline",
            tools={name: function.get("parameters") for name, (_, function) in request.callable_tools.items()},
            requires_call=request.tool_use.mode == "required",
            has_formatted_answer=request.answer_format is not None,
            ends_after_one_call=not request.tool_use.is_parallel,
        )
        return replace(reading, reply_format=model.reply_format, expected=expected)

    def _thinking(self, prompt: Prompt, continues_text: bool) -> Thinking:
        """By the prompt's final turn. Markers in the messages before it do not count."""
        earlier = [
            span for span in prompt.spans if not continues_text or span.source.item != prompt.spans[-1].source.item
        ]
        first = prompt.count_tokens_before(earlier[-1].stop) if earlier else 0
        return self._model.reply_format.thinking_after(prompt.token_ids[first:], continues_text)

    def _thinking_budget(self, thinking: Thinking) -> ThinkingBudget | None:
        if (max_tokens := self._request.thinking_budget) is None or thinking == "over":
            return None
        return self._model.reply_format.thinking_budget(max_tokens, thinking)
