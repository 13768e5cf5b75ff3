"""Splits a conversation into sequences, so that each response is trained on in its context at inference.

Many templates rewrite the past: they drop earlier reasoning, or move the tools to the latest question. A
response then looks as the model must write it only in its own rendering: its prompt at inference, and itself.
Responses share a sequence if their own renderings all begin that sequence. With targets in brackets:

    Q1, think1 A1, Q2, think2 A2    becomes    Q1 [think1 A1]    and    Q1 A1 Q2 [think2 A2]

To render the conversation up to every response would take quadratic time, even where one sequence comes out.
So the end of a sequence is found by doubling and bisection, and of the responses that are alike in all that
templates look at, only the oldest is compared with its own rendering.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from planfeed.formats.errors import RecordError
from planfeed.formats.plan.ingest_notes import (
    LOST_REASONING,
    UNWRITTEN_PROMPT,
    UNWRITTEN_REASONING,
    left_out_notes,
)
from planfeed.planner.chat.conversations import Conversation, Message, start_of_reasoning, text_of
from planfeed.planner.chat.response_spans import Response
from planfeed.planner.chat.template import Chat, ChatTemplate

_ENDING_LENGTH = 8  # Two texts open a response alike if they end in this many equal characters.


def render_sequences(
    template: ChatTemplate, conversation: Conversation, *, split: bool, last_only: bool
) -> tuple[list[Chat], dict[str, int]]:
    """A conversation's sequences, which are one unless `split`, and the notes of what they lack."""
    turns = _Turns(template, conversation, last_only=last_only)
    sequences = turns.split() if split else [(turns.whole, turns.trained)]
    notes = left_out_notes(turns.whole.left_out)
    final = len(conversation.messages) - 1  # `left_out` counts its reasoning.
    lost = [turn for each in sequences for turn in turns.without_reasoning(*each) if turn != final]
    if lost:
        would_split_help = not split and turns.can_keep_reasoning(lost[0])
        notes[LOST_REASONING if would_split_help else UNWRITTEN_REASONING] = len(lost)
    notes[UNWRITTEN_PROMPT] = int(turns.lacks_a_prompt)
    chats = [chat for chat, _ in sequences]
    notes |= {note: 1 for chat in chats for note in chat.tag_notes}
    return _merged(chats) if template.has_stop else chats, notes  # An added EOS ends only a last response.


def _merged(chats: list[Chat]) -> list[Chat]:
    """The sequences, where one that extends the one before it takes over that one's targets."""
    merged = chats[:1]
    for chat in chats[1:]:
        earlier = merged.pop().responses if chat.text.startswith(_through_stop(merged[-1])) else []
        merged.append(replace(chat, responses=[*earlier, *chat.responses]))
    return merged


class _Turns:
    """The responses of one conversation that are targets. A turn is the index of a message."""

    def __init__(self, template: ChatTemplate, conversation: Conversation, *, last_only: bool) -> None:
        self._template = template
        self._conversation = conversation
        self._messages = messages = conversation.messages
        self._renderings: dict[int, Chat] = {}
        self._own_renderings: dict[int, Chat] = {}
        self.lacks_a_prompt = False  # whether a response was seen to follow only a part of its prompt
        self.whole = self._through(len(messages) - 1)
        self._responses = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        if len(self.whole.responses) < len(self._responses):
            # The template joins consecutive messages of the assistant. The last of them stands for all.
            self._responses = [turn for turn in self._responses if self._role(turn + 1) != "assistant"]
        chosen = self._responses[-1:] if last_only else self._responses
        self.trained = [turn for turn in chosen if messages[turn].get("weight") != 0]

    def split(self) -> list[tuple[Chat, list[int]]]:
        """Each sequence, and the turns that are its targets. If the whole will do, it is the only one."""
        if self._begins_with_all(len(self._messages) - 1, self.trained):
            return [(self.whole, self.trained)]
        sequences = []
        waiting = self.trained
        while waiting:
            count = self._count_that_share(waiting)
            turns, waiting = waiting[:count], waiting[count:]
            chat = self._through(turns[-1]) if count > 1 else self._own(turns[0])
            earlier = max(len(self._through(turns[0]).responses) - 1, 0)
            responses: list[Response] = [[]] * earlier + chat.responses[earlier:]
            sequences.append((replace(chat, responses=responses), turns))
        return sequences

    def without_reasoning(self, chat: Chat, turns: Sequence[int]) -> list[int]:
        """Those of `turns` that have reasoning, and that `chat` writes without it."""
        reasonings = {turn: start for turn in turns if (start := start_of_reasoning(self._messages[turn]))}
        if not reasonings:
            return []
        written = self._texts_up_to(chat, turns)
        return [turn for turn, start in reasonings.items() if start not in written.get(turn, chat.text)]

    def can_keep_reasoning(self, turn: int) -> bool:
        """Whether the template writes a response's reasoning when the conversation ends there."""
        try:
            return not self.without_reasoning(self._through(turn), [turn])
        except RecordError:
            return False

    def _through(self, turn: int) -> Chat:
        """The rendering of the conversation if it ended with `turn`."""
        if turn not in self._renderings:
            shortened = replace(self._conversation, messages=self._messages[: turn + 1])
            self._renderings[turn] = self._template.apply(shortened)
        return self._renderings[turn]

    def _own(self, turn: int) -> Chat:
        """The response at `turn` after its prompt at inference, as far as the template's text allows."""
        if turn not in self._own_renderings:
            history = replace(self._conversation, messages=self._messages[:turn])
            prompt = self._template.prompt(history)
            chat = self._own_renderings[turn] = _after_prompt(self._through(turn), prompt)
            self.lacks_a_prompt |= not chat.text.startswith(prompt.rstrip())
        return self._own_renderings[turn]

    def _count_that_share(self, turns: list[int]) -> int:
        """How many of `turns`, from the first on, make one sequence."""

        def is_too_many(count: int) -> bool:
            return not self._begins_with_all(turns[count - 1], turns[:count])

        enough = 1
        while 2 * enough <= len(turns) and not is_too_many(2 * enough):
            enough *= 2
        doubtful = range(enough + 1, min(2 * enough, len(turns) + 1))
        return enough + bisect_left(doubtful, True, key=is_too_many)

    def _begins_with_all(self, last: int, turns: list[int]) -> bool:
        """Whether the rendering through `last` begins with the own rendering of each of `turns`."""
        chat = self._through(last)
        return all(
            chat.text.startswith(_through_stop(self._own(turn)))
            for turn in self._oldest_of_each_kind(chat, turns)
        )

    def _oldest_of_each_kind(self, chat: Chat, turns: list[int]) -> Iterator[int]:
        """One turn for each way in which `chat` writes a response and the messages that lead up to it."""
        yield from turns[:1]  # Most splits show here, before the others are looked at.
        written = self._texts_up_to(chat, turns)
        seen = set()
        for previous, turn in pairwise(turns):
            kind: Hashable = turn
            if turn in written:
                messages = self._messages[previous + 1 : turn + 1]
                kind = frozenset(_traits(each, written[turn]) for each in messages), self._role(turn + 1)
            if kind not in seen:
                seen.add(kind)
                yield turn

    def _texts_up_to(self, chat: Chat, turns: Sequence[int]) -> dict[int, str]:
        """For each response, the text from the end of the one before it through its own.

        It is empty if the responses cannot be matched with turns, as when a template tags only some.
        """
        if len(chat.responses) <= bisect_left(self._responses, turns[-1] if turns else 0):
            return {}
        texts = {}
        start = 0
        for turn, ranges in zip(self._responses, chat.responses, strict=False):
            if ranges:
                texts[turn] = chat.text[start : ranges[-1][1]]
                start = ranges[-1][1]
        return texts

    def _role(self, turn: int) -> str | None:
        return self._messages[turn]["role"] if turn < len(self._messages) else None


def _after_prompt(chat: Chat, prompt: str) -> Chat:
    """The chat with `prompt` in place of all before its last response, if the two differ only in the past.

    Some templates write a system prompt, or the last reasoning, only while a question is the last message.
    A prompt that ends otherwise is not taken: it may open a reasoning block that the response never closes.
    """
    if chat.text.startswith(prompt) or not (chat.responses and chat.responses[-1]):
        return chat
    *earlier, last = chat.responses
    context = chat.text[: last[0][0]]
    if not prompt.endswith(context[-_ENDING_LENGTH:]):
        return chat
    shift = len(prompt) - len(context)
    responses: list[Response] = [[] for _ in earlier]
    responses.append([(start + shift, end + shift) for start, end in last])
    return replace(chat, text=prompt + chat.text[len(context) :], responses=responses)


def _through_stop(chat: Chat) -> str:
    """The text through the last response's stop. What follows, such as a final EOS, is no context."""
    last = chat.responses[-1] if chat.responses else []
    return chat.text[: last[-1][1]] if last else chat.text


def _traits(message: Message, written: str) -> Hashable:
    """What may decide how a template writes a message, and whether `written` has its texts unchanged."""
    text = text_of(message)
    filled_keys = frozenset(key for key, value in message.items() if value)
    has_reasoning_written = start_of_reasoning(message) in written
    return message["role"], filled_keys, text == text.strip(), text in written, has_reasoning_written
