"""Uses idle time to compute a conversation's history as the template will render it in the next turn.

That differs from what the model has just computed wherever the template drops reasoning, or the reply's text
tokenizes otherwise than it was sampled.
"""

import asyncio
import contextlib
import time
from array import array
from collections import deque
from dataclasses import dataclass, field, replace

from preheat.cache.keys import Scope, Selection
from preheat.engine.client import Engine
from preheat.engine.messages import Job, Prefilled
from preheat.errors import UnavailableError
from preheat_model.errors import PreheatError
from preheat_model.text.prompt import Conversation, PromptBuilder
from preheat_model.text.template import Message

_PAUSE_SECONDS = 0.05  # A program that answers at once should not find a step in its way.
_MAX_WAITING = 64
_MAX_AGE_SECONDS = 300


@dataclass(eq=False)
class _Turn:
    conversation: Conversation
    reply: Message
    scope: Scope
    ended_at: float = field(default_factory=time.monotonic)


class Preheater:
    def __init__(self, prompts: PromptBuilder, engine: Engine) -> None:
        self._prompts = prompts
        self._engine = engine
        self._turns: deque[_Turn] = deque(maxlen=_MAX_WAITING)
        self._task: asyncio.Task[None] | None = None

    def note(self, conversation: Conversation, reply: Message, scope: Scope) -> None:
        self._turns.append(_Turn(conversation, reply, scope))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work_off())

    def forget(self, selection: Selection) -> None:
        self._turns = deque((turn for turn in self._turns if not selection.covers(turn.scope.owner)), _MAX_WAITING)
        self._engine.interrupt_background()

    async def _work_off(self) -> None:
        while self._turns:
            turn = self._turns[-1]  # The latest conversation is the likeliest to go on.
            age = time.monotonic() - turn.ended_at
            if age < _PAUSE_SECONDS or self._engine.num_jobs or self._engine.state != "ready":
                await asyncio.sleep(_PAUSE_SECONDS)
            elif (age > _MAX_AGE_SECONDS or await self._compute(turn)) and turn in self._turns:
                self._turns.remove(turn)

    async def _compute(self, turn: _Turn) -> bool:
        """Returns False if it was interrupted. What it had computed by then stays in the cache."""
        try:
            history = await asyncio.to_thread(self._next_history, turn, self._engine.require_info().max_context)
            if self._engine.num_jobs or turn not in self._turns:
                return False
            job = Job(prompt=history, max_tokens=0, scope=turn.scope, is_background=True)
            with contextlib.closing(self._engine.submit(job)) as submission:
                while not isinstance((await submission.next_events())[-1], Prefilled):
                    pass
        except UnavailableError:
            return False
        except PreheatError:
            pass  # The history is too long or the template refuses it. The real request will get that error.
        return True

    def _next_history(self, turn: _Turn, max_context: int) -> "array[int]":
        """The next prompt, up to where its new message begins."""
        following = {"role": "user", "content": "x"}
        if calls := turn.reply.get("tool_calls"):  # Some templates write the call's id or name before its result.
            following = {"role": "tool", "content": "x", "tool_call_id": calls[0]["id"]}
        messages = [*turn.conversation.messages, turn.reply, following]
        conversation = replace(turn.conversation, messages=messages)
        prompt = self._prompts.build(conversation, owner=turn.scope, max_tokens=max_context - 1)
        starts = [span.start for span in prompt.spans if span.source.path == f"messages[{len(messages) - 1}].content"]
        return prompt.token_ids[: max(prompt.count_tokens_before(min(starts, default=0)), 1)]
