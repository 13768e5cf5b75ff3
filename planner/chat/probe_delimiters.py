r"""Learns what a chat template writes around a response, so that response_spans.py can cut it off.

The main probe has two questions and two answers, whose contents are sentinel words. With A1 and A2 for the
answers' words, a template may write this for the assistant's two messages:

    <assistant>A1<end>\n
    <assistant>A2<end>\n

The stop is the text that follows both words, without white space at its end. The rest is the trailer. The
header reaches to where inference.py says that the response starts.

What is learned is then tried on more probes. It is used only for the kinds of conversation in which it finds
the same responses as inference.py.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from planfeed.formats.errors import RecordError
from planfeed.planner.chat.conversations import Message
from planfeed.planner.chat.inference import Inference, Range
from planfeed.planner.chat.probe_inputs import (
    ANSWER,
    CHAT,
    QUESTION,
    REASONED_CHAT,
    SECOND_ANSWER,
    SYSTEM,
    TOOL_CHAT,
    AsProbe,
    Render,
    make_message,
)
from planfeed.planner.chat.render import Rendering
from planfeed.planner.chat.response_spans import Delimiters, Header, untrimmed_responses
from planfeed.planner.chat.stops import common_prefix


def probe_delimiters(
    render: Render, as_probe: AsProbe, inference: Inference, eos_token: str | None, compared: Iterable[str]
) -> Delimiters | None:
    """The template's delimiters, or None if only the slow way finds its responses.

    `compared` are the strings that the template may look for in a message.
    """
    endings = _endings(render(as_probe(CHAT), False), eos_token, is_tagged=False)
    delimiters = endings and _with_headers(endings, render, as_probe, inference)
    return delimiters and replace(delimiters, switches=_switches(compared, render, as_probe))


def probe_tags(render: Render, as_probe: AsProbe, eos_token: str | None) -> Delimiters | None:
    """The delimiters that read the template's {% generation %} tags, or None if it has none.

    Raises `RecordError` if they do not enclose its responses.
    """
    chat = render(as_probe(CHAT), False)
    if not any(passage.is_tagged for passage in chat.passages):
        return None
    if endings := _endings(chat, eos_token, is_tagged=True):
        return endings
    raise RecordError("it does not write the assistant's messages in its {% generation %} tags")


def _endings(chat: Rendering, eos_token: str | None, is_tagged: bool) -> Delimiters | None:
    """The stop and the trailers in the main probe, or None if its last answer is not found."""
    last = _range_of(SECOND_ANSWER, chat, is_tagged)
    if last is None:
        return None
    earlier = _range_of(ANSWER, chat, is_tagged)  # Tags may pick the last answer alone.
    after_last = chat.text[slice(*last)].partition(SECOND_ANSWER)[2]
    after_earlier = chat.text[slice(*earlier)].partition(ANSWER)[2] if earlier else after_last
    stop = common_prefix(after_earlier, after_last).rstrip()
    if eos_token and eos_token in stop:
        stop = stop[: stop.index(eos_token) + len(eos_token)]
    return Delimiters(
        headers=None,
        stop=stop,
        trailers=(after_earlier[len(stop) :], after_last[len(stop) :]) if stop else (),
        closes_earlier=bool(after_earlier.strip()),
        closes_last=bool(after_last.strip()),
    )


def _with_headers(
    delimiters: Delimiters, render: Render, as_probe: AsProbe, inference: Inference
) -> Delimiters | None:
    """Add the headers, and check the result against the slow way."""
    # Headers are learned from an answer that is not the last, since some templates give the last an empty
    # reasoning block.
    headers = {}
    for role, history in ("user", CHAT[:1]), ("tool", TOOL_CHAT):
        with suppress(RecordError):
            messages = as_probe([*history, *CHAT[1:]])
            rendering = render(messages, False)
            if written := _range_of(ANSWER, rendering, is_tagged=False):
                start = inference.start(rendering.text, messages, len(messages) - 3)
                headers[role] = Header.between(rendering.text, written[0], start)
    delimiters = replace(delimiters, headers=headers)

    def agrees(probe: Sequence[Message]) -> bool:
        try:
            messages = as_probe(probe)
            rendering = render(messages, False)
        except RecordError:  # It will refuse such records too.
            return True
        try:
            slow = [[each] for each in inference.find_responses(rendering.text, messages).values()]
            return delimiters.find_responses(rendering, messages, inference) == slow
        except RecordError:
            return False

    if not all(map(agrees, [CHAT, REASONED_CHAT, [make_message("system", SYSTEM), *CHAT]])):
        return None
    return replace(delimiters, finds_calls=all(map(agrees, [[*TOOL_CHAT, *CHAT[1:]], [*TOOL_CHAT, CHAT[1]]])))


def _switches(compared: Iterable[str], render: Render, as_probe: AsProbe) -> tuple[str, ...]:
    """Those of the strings that, as a question, give another generation prompt than the usual one."""

    def generation_prompt(question: str) -> str | None:
        with suppress(RecordError):
            messages = as_probe([make_message("user", question)])
            prompted = render(messages, True).text
            return prompted.removeprefix(common_prefix(render(messages, False).text, prompted))
        return None

    usual = generation_prompt(QUESTION)
    return tuple(text for text in sorted(compared) if generation_prompt(text) not in (usual, None))


def _range_of(word: str, rendering: Rendering, is_tagged: bool) -> Range | None:
    """All that the template wrote for the response that holds a sentinel word."""
    ranges = (each for response in untrimmed_responses(rendering, is_tagged) for each in response)
    return next(((start, end) for start, end in ranges if word in rendering.text[start:end]), None)
