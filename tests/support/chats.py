"""Conversations, and tokenizers in the manner of four families of models.

Each family's template is in templates/. Its comments `begin` and `end` enclose the responses: planfeed
sees comments, and an oracle turns them into brackets or into {% generation %} tags.
"""

import itertools
import json
import random
import zlib
from pathlib import Path

import jinja2
import tokenizers

from planfeed.executor import Loader
from support import X, plan, write_jsonl

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
WORDS = ["the", "user", "assistant", "model", "weather", "is", "fine", "what", "in", "Paris", "\n\n", "42"]
SPECIAL = {  # BOS and EOS first
    "llama": "<|begin|> <|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
    "mistral": "<s> </s> [INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]",
    "gemma": "<bos> <eos> <start_of_turn> <end_of_turn> <call> </call> <result> </result>",
    "qwen": "<|endoftext|> <|im_end|> <|im_start|> <think> </think> <tool_call> </tool_call>",
}
# Of the tokens and labels of `conversations()`. tokenizers 0.x and 1.x must both give these.
CHECKSUMS = {"llama": 3847534335, "mistral": 746903664, "gemma": 181325041, "qwen": 763267301}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Is it < 0 \N{DEGREE SIGN}C?",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


def chat(*contents, **last):
    """Messages of the user and the assistant in turn. The last gets more keys."""
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    return [*messages[:-1], messages[-1] | last]


def call(arguments, number=0):
    return {
        "id": f"call{number:05}",
        "type": "function",
        "function": {"name": "weather", "arguments": arguments},
    }


def conversations(count=60):
    """Records that hold what breaks searches and prefixes: names of roles, repeats, odd space, no text."""
    choose = random.Random(0).choice
    pieces = [
        *WORDS,
        " ",
        "  ",
        "\n",
        "\t",
        ".",
        '"',
        "\\",
        "<b>",
        "e\u0301",
        "\u5929\u6c14",
        "\U0001f600",
        SPACE,
    ]

    def text():
        return "".join(choose(pieces) + choose(["", " "]) for _ in range(choose([0, 1, 1, 2, 5, 30])))

    records = []
    for _ in range(count):
        messages, has_tools = [{"role": "system", "content": text()}] * choose([0, 1]), choose([False, True])
        for _ in range(choose([1, 2, 5])):
            messages += chat(text())
            for _ in range(choose([0, 1, 2]) * has_tools):
                calls = [call({"city": text(), "all": True}, number) for number in range(choose([1, 1, 2]))]
                messages.append({"role": "assistant", "content": "", "tool_calls": calls})
                messages += [{"role": "tool", "content": text(), "tool_call_id": it["id"]} for it in calls]
            thought = choose([{}, {}, {"reasoning_content": text()}])
            messages.append({"role": "assistant", "content": text(), **thought})
        messages += chat(text()) * choose([0, 0, 0, 1])
        records.append({"messages": messages, **({"tools": [WEATHER]} if has_tools else {})})
    return records


def template_of(family, begin="{#- begin #}", end="{#- end #}"):
    source = (Path(__file__).parents[1] / "templates" / f"{family}.jinja").read_text()
    return source.replace("{#- begin #}", begin).replace("{#- end #}", end)


def bracketed(family, record, **variables):
    """The text of a record from plain Jinja, with each response between U+0002 and U+0003."""
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, ensure_ascii=False, **options)
    bos, eos = SPECIAL[family].split()[:2]
    known = {"tools": None, "bos_token": bos, "eos_token": eos, "strftime_now": lambda _: "01 Jan 2025"}
    template = environment.from_string(template_of(family, "{{- '\2' }}", "{{- '\3' }}"))
    return template.render(known | record | variables)


def write_tokenizer(family, folder=None, **config):
    """A folder as `save_pretrained` leaves it: byte-level for Llama and Qwen, else like SentencePiece."""
    is_byte_level = family in ("llama", "qwen")
    if is_byte_level:
        shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
        hidden = [byte for byte in range(256) if byte not in shown]
        letters = {byte: chr(byte) for byte in shown} | {byte: chr(256 + n) for n, byte in enumerate(hidden)}
        pieces = sorted(letters.values())
        words = [word.translate(letters) for word in [*(" " + word for word in WORDS), *WORDS]]
    else:
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *map(chr, range(33, 127)), "\n", SPACE]
        words = [*(SPACE + word for word in WORDS), *WORDS]
    merges = list(dict.fromkeys((word[:n], word[n]) for word in words for n in range(1, len(word))))
    special = SPECIAL[family].split()
    vocabulary = {piece: n for n, piece in enumerate([*special, *pieces, *map("".join, merges)])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always", "split": False}
    first = {"SpecialToken": {"id": special[0], "type_id": 0}}
    a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    bos = {special[0]: {"id": special[0], "ids": [0], "tokens": special[:1]}}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": "think" not in token, **flags}
            for number, token in enumerate(special)
        ],
        "normalizer": {
            "qwen": {"type": "NFC"},
            "gemma": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
        }.get(family),
        "pre_tokenizer": byte_level if is_byte_level else metaspace if family == "mistral" else None,
        "post_processor": None
        if family == "qwen"
        else {
            "type": "TemplateProcessing",
            "single": [first, a],
            "pair": [first, a, b],
            "special_tokens": bos,
        },
        "decoder": byte_level
        if is_byte_level
        else {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
            ],
        },
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": not is_byte_level},
    }
    path = Path(folder or family)
    path.mkdir()
    (path / "tokenizer.json").write_text(json.dumps(spec))
    names = {"bos_token": special[0], "eos_token": special[1], "chat_template": template_of(family)}
    (path / "tokenizer_config.json").write_text(json.dumps(names | config))
    return str(path)


class Reference:
    """The tokenizers library on its own, in either version."""

    def __init__(self, path):
        loaded = tokenizers.Tokenizer.from_file(
            str(Path(path, "tokenizer.json") if Path(path).is_dir() else path)
        )
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded

    def encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids):
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def plan_examples(records, source=None, **config):
    """Plan records, or a file of them, one to a row and in order. Returns what plan.json holds."""
    files = write_jsonl("data.jsonl", records) if isinstance(records, list) else str(records)
    shape = {"seq_len": 4096, "global_batch_size": 8, "packing": "none", "shuffle": False, "drop_last": False}
    return plan(sources={"data": {"files": files, **(source or {})}}, **shape | config)


def examples_of(records, source=None, **config):
    """The tokens and labels of each record, without padding."""
    plan_examples(records, source, **config)
    return [
        (ids[is_real == 1].tolist(), labels[is_real == 1].tolist())
        for batch in Loader("plan", outputs=["input_ids", "labels", "attention_mask"])
        for ids, labels, is_real in zip(*batch.values(), strict=True)
        if is_real.any()
    ]


def checksum(examples):
    return zlib.crc32(json.dumps(examples).encode())


def runs_of(labels):
    """The targets, as runs of tokens."""
    return [list(run) for is_target, run in itertools.groupby(labels, lambda label: label != X) if is_target]


def spell(ids):
    """Tokens of the `bytes` tokenizer as text, with EOS as $."""
    return bytes(ord("$") if token == 256 else token for token in ids).decode()


def shown(records, source=None, template=None, **config):
    """Each record under the `bytes` tokenizer, with its targets in {braces}."""
    if template:
        Path("template.jinja").write_text(template)
    config = {"tokenizer": "bytes", "chat_template": "template.jinja" if template else "chatml"} | config
    texts = []
    for ids, labels in examples_of(records, source, **config):
        runs = itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != X)
        parts = [(is_target, spell(token for token, _ in run)) for is_target, run in runs]
        texts.append("".join(f"{{{text}}}" if is_target else text for is_target, text in parts))
    return texts


def notes():
    return json.loads(Path("plan/plan.json").read_text())["sources"]["data"]["notes"]
