"""Rewrites messages for templates that lack a role, or take roles only in some order. All text keeps its place."""

from itertools import takewhile

from preheat_model.text.template import Message
from preheat_model.text.traced import join

_BLANK = " "  # Some templates refuse a turn that is empty.


def merge_leading_system(messages: list[Message]) -> list[Message]:
    leading = _leading_system(messages)
    if len(leading) > 1:
        return [_merged(leading), *messages[len(leading) :]]
    return messages


def move_later_system(messages: list[Message]) -> list[Message]:
    """A later system message keeps its place, since moving it to the top would change every token after it."""
    leading = _leading_system(messages)
    return leading + move_all_system(messages[len(leading) :])


def move_all_system(messages: list[Message]) -> list[Message]:
    """System text ends the user turn or tool result before it, or else opens the next user turn.

    After a tool result it gets no turn of its own, because a new user turn makes templates drop earlier reasoning.
    """
    turns: list[list[Message]] = []
    for message in messages:
        last_turn = turns[-1] if turns else []
        follows_input = bool(last_turn) and last_turn[0]["role"] != "assistant"
        follows_system = follows_input and all(each["role"] == "system" for each in reversed(last_turn))
        if (message["role"] == "system" and follows_input) or (message["role"] == "user" and follows_system):
            last_turn.append(message)
        else:
            turns.append([message])
    merged = [_merged(turn) | {"role": turn[0]["role"]} for turn in turns]
    return [message | {"role": "user"} if message["role"] == "system" else message for message in merged]


def alternate_roles(messages: list[Message]) -> list[Message]:
    """The user speaks first, and the two sides take turns. Calls and their results are part of the assistant's turn."""
    turns: list[list[Message]] = []
    due = "user"
    for message in messages:
        if message["role"] == "system":
            turns.append([message])
            continue
        side = "user" if message["role"] == "user" else "assistant"
        ends_turn = message["role"] != "tool" and not message.get("tool_calls")
        if side == due:
            turns.append([message])
        elif ends_turn and turns and turns[-1][0]["role"] == side:
            turns[-1].append(message)
        else:
            turns += [[{"role": due, "content": ""}], [message]]
        due = "user" if side == "assistant" and ends_turn else "assistant"
    if all(turn[0]["role"] == "system" for turn in turns):
        turns.append([{"role": "user", "content": ""}])
    return [
        message if message["content"] or message.get("tool_calls") else message | {"content": _BLANK}
        for message in map(_merged, turns)
    ]


def content_as_parts(messages: list[Message]) -> list[Message]:
    """Templates of models that also read images may take nothing else."""
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _leading_system(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def _merged(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    fields = {key: value for message in messages for key, value in message.items()}
    return fields | {"content": join([message["content"] for message in messages if message["content"]], "\n\n")}
