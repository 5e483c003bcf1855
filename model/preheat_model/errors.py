"""The root of Preheat's exceptions. Each message is one line that is fit to show to a user."""

import re


class PreheatError(Exception):
    pass


class LoadError(PreheatError):
    """A model cannot be fetched, read or held in memory."""


class MismatchError(LoadError):
    """A back end disagrees with plain torch."""


class TemplateError(PreheatError):
    """The chat template refused a conversation."""


class GrammarError(PreheatError):
    """A schema or a pattern cannot be enforced."""

    def __init__(self, report: str) -> None:
        # llguidance adds places in our own grammar, and an excerpt of it.
        reason = re.sub(r"^at \d+\(\d+\): |\n +\d+ \|.*", "", report, flags=re.DOTALL)
        super().__init__(" ".join(reason.split())[:400])


class PromptTooLongError(PreheatError):
    def __init__(self, num_tokens: int, *, exact: bool = True) -> None:
        super().__init__(f"{num_tokens} tokens" if exact else f"at least {num_tokens} tokens")
        self.num_tokens = num_tokens


def first_line(error: BaseException) -> str:
    """What a library's exception says, cut to fit in one of our messages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
