r"""Holds what a template's {% generation %} tags enclose to the rule of inference.py.

The generation prompt is never a target, and a difference in white space alone goes to the rule. Any other
difference may be what the template's author meant, so it is kept and noted.

>>> text = "<user>Hi<end>\n<assistant>Hello<end>\n"
>>> reconcile(text, tagged=[[(14, 36)]], ruled=[[(25, 35)]], has_prompt=True)
([[(25, 35)]], [])
>>> reconcile(text, tagged=[[(30, 35)]], ruled=[[(25, 35)]], has_prompt=True)
([[(30, 35)]], ['conversations_whose_generation_tags_leave_out_part_of_the_responses'])
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain

from planfeed.formats.plan.ingest_notes import TAGS_ALONE, TAGS_ON_LESS, TAGS_ON_MORE, UNTAGGED_REASONING
from planfeed.planner.chat.conversations import Message, start_of_reasoning
from planfeed.planner.chat.inference import Range
from planfeed.planner.chat.response_spans import Response


def reconcile(
    text: str, tagged: list[Response], ruled: list[Response], *, has_prompt: bool
) -> tuple[list[Response], list[str]]:
    """The responses to train on, and the notes that say how they still differ from the rule's."""
    ruled = [response for response in ruled if response]
    ends = [response[-1][1] for response in ruled]
    responses = []
    for response in tagged:
        match = bisect_right(ends, response[0][0]) if response else len(ruled)
        if match < len(ruled) and ruled[match][0][0] < response[-1][1]:
            responses.append(_corrected(text, response, ruled[match], has_prompt))
        else:
            responses.append(response)
    return responses, _differences(text, sorted(chain(*responses)), sorted(chain(*ruled)))


def notes_without_rule(text: str, tagged: list[Response], messages: Sequence[Message]) -> list[str]:
    """The notes on a conversation in which the rule finds no responses, so that the tags alone decide."""
    targets = "".join(text[start:end] for start, end in chain(*tagged))
    trained = (it for it in messages if it["role"] == "assistant" and it.get("weight") != 0)
    lacks_reasoning = any(it not in targets and it in text for it in map(start_of_reasoning, trained))
    return [UNTAGGED_REASONING if lacks_reasoning else TAGS_ALONE]


def _corrected(text: str, tagged: Response, ruled: Response, has_prompt: bool) -> Response:
    if has_prompt:  # Without one, only the tags say who writes the header.
        first = ruled[0][0]
        tagged = [(max(start, first), end) for start, end in tagged if end > first]
    return tagged if _differences(text, tagged, ruled) else ruled


def _differences(text: str, tagged: list[Range], ruled: list[Range]) -> list[str]:
    texts = {
        TAGS_ON_LESS: _text_outside(text, ruled, tagged),
        TAGS_ON_MORE: _text_outside(text, tagged, ruled),
    }
    return [note for note, difference in texts.items() if difference.strip()]


def _text_outside(text: str, ranges: list[Range], others: list[Range]) -> str:
    """The text that is in `ranges` and not in `others`. Both are in order."""
    pieces = []
    for start, end in ranges:
        position = start
        number = bisect_right(others, start, key=lambda other: other[1])
        while number < len(others) and others[number][0] < end:
            pieces.append(text[position : others[number][0]])
            position = others[number][1]
            number += 1
        pieces.append(text[position:end])
    return "".join(pieces)
