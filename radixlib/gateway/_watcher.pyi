from typing import final

from typing_extensions import Buffer

@final
class AnswerWatcher:
    """Follows one answer, streamed or whole, as a proxy passes its bytes on.

    It knows the chat, completions, Responses, Anthropic, SGLang and llama.cpp dialects by their content.
    Where the chunks begin and end makes no difference. Bytes that it cannot read are passed over, and never raise.
    Of a long answer it keeps only an outline, so megabytes of log probabilities cost little time and no memory.
    """
    def __init__(self) -> None: ...
    @property
    def started(self) -> bool:
        """Whether a generated token has come: text, reasoning or a tool call, but not a role or a comment."""
    @property
    def done(self) -> bool:
        """Whether the answer has come to its end."""
    @property
    def id(self) -> str | None:
        """The response's id, or None."""
    @property
    def stop_reason(self) -> str | None:
        """Why the answer stopped, in the engine's word, or None."""
    @property
    def error(self) -> str | None:
        """The message of an error that the engine reported inside the answer, or None."""
    @property
    def error_status(self) -> int | None:
        """The HTTP status that this error stands for, or None if it does not say."""
    @property
    def prompt_tokens(self) -> int | None:
        """The engine's count of the prompt's tokens, the cached ones included, or None."""
    @property
    def cached_tokens(self) -> int | None:
        """How many of them the engine had in its cache, or None."""
    @property
    def output_tokens(self) -> int | None:
        """The engine's count of the answer's tokens, or None."""
    def feed(self, chunk: Buffer, /) -> bool:
        """Take the next bytes, and return `done`. A stream is done with the blank line after its last event."""
    def close(self) -> bool:
        """The body has ended: read what is left, and return `done`. A whole answer is read only now."""
