"""What a request can be refused with, and how each dialect words it."""

from typing import Any, Self

_OPENAI_TYPES = {401: "AuthenticationError", 404: "NotFoundError", 500: "InternalServerError", 503: "OverloadedError"}
_OPENAI_CODES = {401: "invalid_api_key", 413: "request_too_large", 500: "server_error", 503: "server_is_overloaded"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    """The client is shown the message, so it names the field and never quotes a prompt or a key."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        """`code`: OpenAI's name for the cause, where it has one that the status does not imply."""
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code or _OPENAI_CODES.get(status)

    @classmethod
    def unsupported(cls, param: str) -> "ApiError":
        return ApiError(f"{param} is not supported", param, code="unsupported_parameter")

    @classmethod
    def needs_state(cls, name: str, param: str | None = None) -> "ApiError":
        message = f"{name} is not supported: it needs stored state, and this server keeps none. Send the whole history"
        return ApiError(message, param or name, code="unsupported_parameter")

    def openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "BadRequestError")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


class ContextOverflow(ApiError):
    """The prompt leaves no room for an answer. Agents compact their history when they see these exact words."""

    def __init__(self, message: str, short: str) -> None:
        super().__init__(message, code="context_length_exceeded")
        self._short = f"prompt is too long: {short}"

    @classmethod
    def of_tokens(cls, tokens: int, max_model_len: int, *, estimated: bool = False) -> Self:
        count = f"about {tokens}" if estimated else str(tokens)
        message = f"This model's maximum context length is {max_model_len} tokens. "
        message += f"However, your prompt has {count} tokens, and the answer needs at least one more."
        return cls(message, f"{count} tokens > {max_model_len - 1} maximum")

    @classmethod
    def of_unbroken_text(cls, most_bytes: int) -> Self:
        cause = f"over {most_bytes} bytes with no gap between two words"
        return cls(f"The prompt is too long. This model's maximum context length is exceeded by {cause}.", cause)

    def anthropic(self) -> dict[str, Any]:
        return ApiError(self._short).anthropic()
