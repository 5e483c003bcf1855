"""What can go wrong with a request. Each dialect puts these into its own error shape."""

from collections.abc import Mapping

from preheat_model.errors import PreheatError, PromptTooLongError


class SettingsError(PreheatError):
    """The server cannot start as it was told to."""


class RequestError(PreheatError):
    status = 400

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.headers = dict(headers or {})

    @property
    def is_our_fault(self) -> bool:
        return self.status >= 500


class ContextLengthError(RequestError):
    def __init__(self, cause: PromptTooLongError, max_context: int, param: str) -> None:
        # Gateways recognise the first words.
        message = (
            f"This model's maximum context length is {max_context} tokens. The prompt comes to {cause}, "
            "and the reply needs at least one more."
        )
        super().__init__(message, param=param, code="context_length_exceeded")
        self.num_tokens = cause.num_tokens
        self.max_context = max_context


class UnauthorizedError(RequestError):
    status = 401


class BudgetError(RequestError):
    status = 402


class ForbiddenError(RequestError):
    status = 403


class NotFoundError(RequestError):
    status = 404


class TooLargeError(RequestError):
    status = 413


class RateLimitError(RequestError):
    status = 429


class ComputeError(RequestError):
    """The model failed on this request, and would again."""

    status = 500


class StorageError(RequestError):
    """The data folder or the database cannot be read or written. A retry may succeed."""

    status = 503


class UnavailableError(RequestError):
    """The worker is not running. A retry may succeed."""

    status = 503
