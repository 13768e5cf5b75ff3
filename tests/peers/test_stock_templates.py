"""Every chat template that TRL ships gives the right targets, or a refusal with a true reason.

The oracle is written on transformers' `apply_chat_template`. A response starts where the conversation leaves
the prompt that the model would get at inference, and ends with the first stop token after its last word.
Targets may differ from that only by a template's {% generation %} tags, and only with a note that says how.
Each verdict is recorded as a property, so `--junitxml` gives the counts.
"""

import json
import re
from contextlib import suppress
from datetime import datetime
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
from support import X
from support.chats import examples_of, notes
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from planfeed.formats.plan.ingest_notes import TAGS_ALONE, TAGS_ON_LESS, TAGS_ON_MORE, UNTAGGED_REASONING

TEMPLATES = sorted(Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja"))
NAMES = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
# The tokens at which these models stop generating. GLM's are the roles that come next.
STOPS = re.compile(
    r"<EOS>|</s>|</assistant>|<end_of_turn>|<end_of_utterance>|<turn\|>|<.end.of.sentence.>|<\|("
    r"END_OF_TURN_TOKEN|call|content_model_end_sampling|end|eom|eom_id|eot|eot_id|im_end|endoftext|return"
    r"|user|observation)\|>|<\|tool_response>"
)
TAG_NOTES = {TAGS_ALONE, TAGS_ON_LESS, TAGS_ON_MORE, UNTAGGED_REASONING}
SPLIT = {"split_special_tokens": True}
WORD = re.compile(r"[A-Z][a-z]+\d\d")  # Each text of a conversation is one such word.
PIECE = re.compile(r"<[^<>\s]+>|\w+|\S")
RAW = re.compile(
    r"""['"]type['"]: ['"](text|thinking)|\\"City|\{'city': 'City"""
)  # data that is printed as it is
# transformers takes null content out of a message, and some templates write a call only beside it.
RESTORE_NULLS = (
    "{% set all = namespace(messages=[]) %}{% for it in messages %}"
    "{% set all.messages = all.messages + [dict({'content': none}, **it)] %}"
    "{% endfor %}{% set messages = all.messages %}"
)
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Gives the weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where."}},
            "required": ["city"],
        },
    },
}


def ask(number):
    return {"role": "user", "content": f"Question{number}"}


def answer(number, thinks=False):
    thought = dict.fromkeys(["reasoning_content", "thinking"], f"Thought{number}") if thinks else {}
    return {"role": "assistant", "content": f"Answer{number}", **thought}


def use_tool(*numbers, thinks=False):
    ids = {number: f"call000{number}" for number in numbers}
    calls = [
        {"id": ids[n], "type": "function", "function": {"name": "weather", "arguments": {"city": f"City{n}"}}}
        for n in numbers
    ]
    results = [
        {"role": "tool", "name": "weather", "tool_call_id": ids[n], "content": f"Result{n}"} for n in numbers
    ]
    return [answer(numbers[0], thinks) | {"content": "", "tool_calls": calls}, *results]


CONVERSATIONS = {
    "plain": [ask(10), answer(11), ask(12), answer(13)],
    "system": [{"role": "system", "content": "Rule20"}, ask(21), answer(22), ask(23), answer(24), ask(25)],
    "reasoning": [ask(30), answer(31, thinks=True), ask(32), answer(33, thinks=True)],
    "tools": [
        ask(40),
        *use_tool(41),
        answer(42),
        ask(43),
        *use_tool(44, thinks=True),
        answer(45, thinks=True),
    ],
    "parallel calls": [ask(50), *use_tool(51, 52), answer(53)],
    "final call": [ask(60), use_tool(61)[0]],
}


def in_form(message, content_form, call_form):
    """A message in one of the forms that the templates' authors expect."""
    message = json.loads(json.dumps(message))
    text = [{"type": "text", "text": message["content"]}]
    if content_form == "parts":
        message["content"] = text
    if content_form == "thinking part" and "thinking" in message:
        message["content"] = [{"type": "thinking", "thinking": message["thinking"]}, *text]
    for call in message.get("tool_calls", []) if call_form != "object" else []:
        if call_form != "object alone":
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if call_form.endswith("alone"):
            message["content"] = None
    return message


class Oracle:
    """One template and one conversation in one form. Its methods raise if there are no right targets."""

    tokenizer = PreTrainedTokenizerFast(  # A token is a character.
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?")), **NAMES
    )
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.FixedLength(1)

    def __init__(self, template, messages, *form):
        template = RESTORE_NULLS + template if form[1].endswith("alone") else template
        self.form = form
        self.is_tagged = bool(re.search(r"\{%-? *generation", template))
        self.messages = [in_form(message, *form) for message in messages]
        self.options = {"chat_template": template, "tools": tools_for(messages)}
        self.text = self.render(self.messages)
        assert not RAW.search(self.text)
        assert all(city in self.text for city in re.findall(r"City\d\d", str(messages)))

    def render(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **self.options, **options)

    def text_and_targets(self):
        text = self.text
        if "tool_calls" in self.messages[-1] and not STOPS.search(text, text.rindex("City")):
            # A final call ends as it would before its result.
            longer = self.render([*self.messages, in_form(use_tool(61)[1], *self.form)])
            text = longer[: self.stop_after(longer, "City61")]
        targets = set()
        for turn, message in enumerate(self.messages):
            if message["role"] == "assistant":
                last_word = WORD.findall(str(message.get("tool_calls") or message["content"]))[-1]
                targets.update(range(self.start(turn), self.stop_after(text, last_word)))
        return text, targets

    def tagged(self):
        """The characters that the template's {% generation %} tags enclose."""
        made = self.tokenizer.apply_chat_template(
            self.messages, return_assistant_tokens_mask=True, tokenizer_kwargs=SPLIT, **self.options
        )
        return {at for at, is_target in enumerate(made["assistant_masks"]) if is_target}

    def start(self, turn):
        history = self.messages[:turn]
        prompt = self.render(history, add_generation_prompt=True)
        if self.text.startswith(prompt):
            return len(prompt)
        # The past is written otherwise by now, so the two are compared from its last word on.
        word = [word for word in WORD.findall(prompt) if word in self.text][-1]
        shared, is_whole = shared_start(prompt.rpartition(word)[2], self.text.rpartition(word)[2])
        # After a question, a response that has nothing of the prompt is in no turn of the assistant.
        assert shared or is_whole or history[-1]["role"] != "user" or self.is_tagged
        if not is_whole:  # Reasoning keeps its opening tag where the prompt has an empty block.
            plain = self.render([*history, *(in_form(it, *self.form) for it in CONVERSATIONS["plain"][1:])])
            shared = min(shared, shared_start(prompt.rpartition(word)[2], plain.rpartition(word)[2])[0])
        return self.text.rindex(word) + len(word) + shared

    @staticmethod
    def stop_after(text, word):
        position = text.rindex(word) + len(word)
        later = WORD.search(text, position)
        stop = STOPS.search(text, position, later.start() if later else len(text))
        assert stop or not later
        return stop.end() if stop else len(text)


def shared_start(prompt, text):
    """How much of `text` repeats `prompt`, white space aside, and whether that is all of the prompt."""
    read = position = 0
    for wanted, found in zip(PIECE.finditer(prompt), PIECE.finditer(text), strict=False):
        if wanted[0] != found[0]:
            break
        read, position = wanted.end(), found.end()
    while prompt[read : read + 1].isspace() and prompt[read] == text[position]:
        read, position = read + 1, position + 1
    return position, not prompt[read:].strip()


def tools_for(messages):
    return [TOOL] if any("tool_calls" in message for message in messages) else None


def right_results(template, messages):
    """For each form of the conversation that the template writes well: its oracle, text and targets."""
    for content_form in "text", "thinking part", "parts":
        for call_form in (
            ("object", "text", "object alone", "text alone") if tools_for(messages) else ("object",)
        ):
            with suppress(Exception):  # A template may fail in any way.
                oracle = Oracle(template, messages, content_form, call_form)
                yield oracle, *oracle.text_and_targets()


def planned(path, names=CONVERSATIONS, **variables):
    """The text and the targets' positions of each conversation that planfeed does not refuse."""
    records = [{"messages": CONVERSATIONS[it], "tools": tools_for(CONVERSATIONS[it])} for it in names]
    config = {"tokenizer": "bytes", "template_kwargs": NAMES | variables, "eos": False, "on_error": "skip"}
    found = {}
    for ids, labels in examples_of(records, chat_template=str(path), seq_len=8192, **config):
        text = bytes(ids).decode()
        first_bytes = [label for byte, label in zip(ids, labels, strict=True) if byte & 0xC0 != 0x80]
        [name] = [name for name, messages in CONVERSATIONS.items() if is_of(text, messages)]
        found[name] = text, {at for at, label in enumerate(first_bytes) if label != X}
    return found


def is_of(text, messages):
    return next(it["content"] for it in messages if it["role"] == "user") in text


def bracketed(text, targets):
    marks = (
        "\N{LEFT DOUBLE ANGLE BRACKET}" * (at in targets and at - 1 not in targets)
        + "\N{RIGHT DOUBLE ANGLE BRACKET}" * (at not in targets and at - 1 in targets)
        for at in range(len(text) + 1)
    )
    return "".join(mark + character for mark, character in zip(marks, [*text, ""], strict=True))


def test_trl_ships_templates():
    assert len(TEMPLATES) > 100


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_targets_are_right_or_the_refusal_is_true(path, monkeypatch, record_property):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2025, 1, 1)))
    template = path.read_text()
    found = planned(path)
    is_noted = bool(TAG_NOTES & notes().keys())
    for name, messages in CONVERSATIONS.items():
        results = right_results(template, messages)
        if name not in found:
            record_property(name, "refused")
            assert next(results, None) is None, f"{name}: refused, though transformers renders it well"
            continue
        text, targets = found[name]
        oracle, _, expected = next((it for it in results if it[1] == text), (None, None, None))
        assert oracle, f"{name}: transformers gives this text for no form of the conversation: {text}"
        noted = set()
        if is_noted:  # Notes are counted by source, so the conversation is planned again, alone.
            planned(path, [name])
            noted = TAG_NOTES & notes().keys()
        if noted:
            check_notes(noted, oracle, text, targets, expected)
        else:
            assert bracketed(text, targets) == bracketed(text, expected), name
        if UNTAGGED_REASONING in noted:
            [(text, targets)] = planned(path, [name], enable_thinking=True).values()
            assert is_target_by_thought(text, targets) == {True}, f"{name}: the remedy does not work"
        record_property(name, "noted" if noted else "right")


def check_notes(noted, oracle, text, targets, by_rule):
    """The targets are what transformers finds in the tags, and the notes say truly how the rule differs."""
    stops = {at for stop in STOPS.finditer(text) for at in range(*stop.span())}
    visible = {at for at, character in enumerate(text) if not character.isspace()}
    tagged = (oracle.tagged() | (by_rule & stops)) & visible
    targets, by_rule = targets & visible, by_rule & visible
    assert tagged & by_rule <= targets <= tagged
    assert (UNTAGGED_REASONING in noted) == (False in is_target_by_thought(text, targets))
    if noted & {TAGS_ALONE, UNTAGGED_REASONING}:
        assert targets == tagged
    else:
        assert (TAGS_ON_LESS in noted) == bool(by_rule - targets)
        assert (TAGS_ON_MORE in noted) == bool(targets - by_rule)


def is_target_by_thought(text, targets):
    return {thought.start() in targets for thought in re.finditer(r"Thought\d\d", text)}
