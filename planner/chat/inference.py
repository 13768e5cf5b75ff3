r"""The rule for targets, applied the slow way: by rendering each response's prompt as inference would.

A response is what the model must write after the prompt that it would be given, through its stop token.

>>> def write(messages, prompt):
...     text = "".join(f"<{it['role']}>{it.get('content')}<end>\n" for it in messages)
...     return text + "<assistant>" * prompt
>>> inference = probe_inference(write, list, eos_token=None)
>>> messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
>>> inference.prompt(messages[:1])
'<user>Hi<end>\n<assistant>'
>>> text = write(messages, False)
>>> [text[start:end] for start, end in inference.find_responses(text, messages).values()]
['Hello<end>']

A finished conversation need not start with a response's prompt. The template may since have dropped
reasoning, or moved the system prompt. The two are then lined up at the end of the message before the
response, and the response starts where they part.

This looks only at a template's text, so it works however the template is built. But it renders the
conversation a few times for each response. response_spans.py is the fast way, and is checked against this.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import NamedTuple, TypeAlias

from planfeed.formats.errors import RecordError, brief
from planfeed.planner.chat.conversations import Message
from planfeed.planner.chat.probe_inputs import ANSWER, CHAT, MARK, QUESTION, SECOND_ANSWER, AsProbe
from planfeed.planner.chat.stops import TAG, Stops, Write, common_prefix, probe_stops

Range: TypeAlias = tuple[int, int]  # half-open

_NEXT_PIECE = re.compile(rf"\s*({TAG}|\w+|\S)")
_SPACE = re.compile(r"\s*")


class Start(NamedTuple):
    position: int
    unwritten: str  # the end of the prompt that the text lacks, such as the opening of a reasoning block


@dataclass(frozen=True)
class Inference:
    """A chat template as a model meets it at inference. Messages must be in a form that it accepts."""

    write: Write
    stops: Stops
    has_prompt: bool  # whether the template writes a generation prompt
    answers: list[Message]  # an answer, a question and a last answer, to stand in for a response
    after_question: str = ""  # what stands between any question and its response

    def prompt(self, history: Sequence[Message]) -> str:
        """The text that a model is given to answer `history`.

        If the template has no generation prompt, that is all that it writes before an answer's content.
        """
        if history and self.has_prompt:
            return self.write(history, True)
        # Many templates cannot write an empty conversation. They may also write a last answer otherwise.
        answers = self.answers[-1:] if history else self.answers
        before = self.write([*history, *answers], False).partition(SECOND_ANSWER if history else ANSWER)[0]
        # White space alone opens no response: the model writes that itself, as part of its first token.
        if history and (asked := self.write(history, True)).rstrip() == before.rstrip():
            return min(asked, before, key=len)
        return before

    def find_responses(self, text: str, messages: Sequence[Message]) -> dict[int, Range]:
        """The range of each response in `text`, which is the rendering of `messages`, by its turn."""
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        starts = {turn: self.start(text, messages, turn).position for turn in turns}
        closed = self.stops.with_final_call_closed(text) if "tool_calls" in messages[-1] else text
        responses = {}
        for turn, next_start in zip(turns, [*starts.values(), len(closed)][1:], strict=True):
            is_last = turn == len(messages) - 1
            limit = len(closed) if is_last else min(next_start, self._next_content(text, messages, turn))
            end = self.stops.end(closed, starts[turn], limit, messages[turn], is_last)
            if end is None and not is_last and messages[turn + 1]["role"] != "assistant":
                raise RecordError(
                    f"turn {turn} is written as {brief(text[starts[turn] : limit])}, with no stop token "
                    "before the next message's content, so its end is unknown"
                )
            responses[turn] = (starts[turn], limit if end is None else end)
        return responses

    def start(self, text: str, messages: Sequence[Message], turn: int) -> Start:
        """Where the response at `turn` starts in `text`, which is the rendering of `messages`."""
        try:
            prompt = self.prompt(messages[:turn])
            if text.startswith(prompt):
                return Start(len(prompt), "")
            # A system prompt is not marked, since it may be written after the response.
            history = [it if it["role"] == "system" else _marked(it, "", MARK) for it in messages[:turn]]
            prompt = self.prompt(history).rpartition(MARK)[2]
            written = self.write([*history, *messages[turn:]], False).rpartition(MARK)[2]
            position, unwritten = follow(prompt, written, 0)
            if unwritten.strip():
                # The prompt may hold an empty reasoning block, and the response a full one. Then the block's
                # opening is the response's own: it starts no later than an answer without reasoning would.
                plain = self.write([*history, *self.answers], False).rpartition(MARK)[2]
                position, unwritten = min(Start(position, unwritten), follow(prompt, plain, 0))
        except RecordError as error:
            raise RecordError(f"turn {turn} has no prompt: {error}") from None
        follows_question = turn > 0 and messages[turn - 1]["role"] == "user"
        is_opened = not (follows_question and unwritten) or written.startswith(self.after_question)
        if not (is_opened and text.endswith(written[position:])):
            raise RecordError(
                f"turn {turn} is written as {brief(written[position:])}, and not after the chat template's "
                f"generation prompt, {brief(prompt)}, so its start is unknown"
            )
        return Start(len(text) - len(written) + position, unwritten)

    def _next_content(self, text: str, messages: Sequence[Message], turn: int) -> int:
        """The position of the first question or result after `turn`: where marking them changes the text."""
        later = [
            it if it["role"] in ("system", "assistant") else _marked(it, MARK, "") for it in messages[turn:]
        ]
        marked = self.write([*messages[:turn], *later], False)
        return len(commonprefix([text, marked]))  # noqa: RUF071  These are no paths.


def probe_inference(write: Write, as_probe: AsProbe, eos_token: str | None) -> Inference:
    """Learn what the rule needs of a template. Raises `RecordError` if it does not write answers."""

    def write_probe(messages: Sequence[Message], prompt: bool) -> str:
        return write(as_probe(messages), prompt)

    stops = probe_stops(write_probe, eos_token)
    asked, answered = write_probe(CHAT[:1], False), write_probe(CHAT[:2], False)
    # Some templates ignore `add_generation_prompt`, since they open a response after every conversation.
    ends_as_before_question = stops.before_question.startswith(answered.rpartition(ANSWER)[2])
    always_prompts = answered.startswith(asked) and not ends_as_before_question
    has_prompt = always_prompts or write_probe(CHAT[:1], True) != asked
    inference = Inference(write, stops, has_prompt, answers=as_probe(CHAT)[-3:])
    prompted = inference.prompt(as_probe(CHAT[:1])).rpartition(QUESTION)[2]
    written = write_probe(CHAT, False).rpartition(QUESTION)[2]
    return replace(inference, after_question=written[: follow(prompted, written, 0).position])


def follow(prompt: str, text: str, position: int) -> Start:
    """Read `prompt` in the text at `position`, in whole words and tags, until the two part.

    White space may differ: templates often space their generation prompt otherwise than their messages.
    """
    if text.startswith(prompt, position):
        return Start(position + len(prompt), "")
    read = 0
    for wanted in _NEXT_PIECE.finditer(prompt):
        found = _NEXT_PIECE.match(text, position)
        if not found or found[1] != wanted[1]:
            break
        read, position = wanted.end(), found.end()
    space = common_prefix(_space_at(prompt, read), _space_at(text, position))
    return Start(position + len(space), prompt[read + len(space) :])


def _space_at(text: str, position: int) -> str:
    return space[0] if (space := _SPACE.match(text, position)) else ""


def _marked(message: Message, before: str, after: str) -> Message:
    """The message with text around its content. A call stays as it is, since text may change its form."""
    content = message.get("content")
    if "tool_calls" in message:
        return message
    if isinstance(content, list):
        first, last = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
        return message | {"content": [*first, *content, *last]}
    return message | {"content": f"{before}{content}{after}"}
