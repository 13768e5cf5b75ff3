"""How a file's records become tokens or fields. With the file's content, this is the key of its shard."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.readers.base import Options, Wanted
from planfeed.formats.shards.shard import FIELD_DTYPES
from planfeed.planner.chat.conversations import FUNCTIONS, TEMPLATE_KWARGS
from planfeed.planner.chat.loss_mask import Targets
from planfeed.planner.config.inputs import ChatColumns, Field, Input
from planfeed.planner.discovery.listing import ListedFile
from planfeed.planner.ingest.recognition import (
    FormOf,
    columns_of,
    find_roles,
    holds_conversations,
    require,
    roles_in,
)
from planfeed.planner.ingest.resources import Resources
from planfeed.planner.layouts import LAYOUTS
from planfeed.planner.tokenizer.load import Tokenizer


class Recipe(Targets, frozen=True, kw_only=True, omit_defaults=True):
    """Defaults are left out of the key, so a new field with a default changes no existing shard's key."""

    format: str
    options: Options = Options()
    preprocess: str | None = None  # a digest, as are `template` and `tokenizer`
    text: str | None = None
    tokens: str | None = None
    loss_mask: str | None = None
    labels: str | None = None
    prompt: str | None = None
    response: str | None = None
    messages: ChatColumns | list[str] = []
    context: str | None = None  # the first of `messages`, if its responses are no targets
    system: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    tools: str | None = None
    turns: str | None = None
    roles: dict[str, str] = {}
    template: str | None = None
    split_turns: bool = False
    fields: tuple[Field, ...] = ()
    tokenizer: str | None = None  # of tokenizer.json alone, so that fingerprints change only with tokens
    added_tokens: str | None = None  # the digest of the whole tokenizer, if its settings add tokens
    special_tokens: bool = False  # whether a document's text may spell one
    strip: tuple[int, ...] = ()  # the ids of `strip_tokens`
    after: tuple[int, ...] = ()  # the ids added after each document, or each side of a pair

    @property
    def columns(self) -> Wanted:
        """The columns to read, and what each must hold."""
        if self.fields:
            return dict.fromkeys([field.column for field in self.fields], "value")
        named = dict(columns_of(roles_in(self)))
        return named | {column: "optional" for column in self._implied_columns if column not in named}

    @property
    def _implied_columns(self) -> list[str]:
        """The columns that a conversation's record may have, and that no key names."""
        if not self.template:
            return []
        return [TEMPLATE_KWARGS, FUNCTIONS] if (self.tools or "").lower() == "tools" else [TEMPLATE_KWARGS]

    @property
    def holds_examples(self) -> bool:
        return bool(self.prompt or self.messages or self.turns or self.chosen)

    @property
    def masked(self) -> bool:
        return bool(self.loss_mask or self.labels or self.holds_examples)

    @property
    def keeps_tokens(self) -> bool:
        """Whether tokens pass unchanged, so that a file of tokens can be read in place."""
        return not (self.masked or self.preprocess or self.strip or self.before or self.after)

    @property
    def width(self) -> int | None:
        """The bytes of a record's fields, or None if it has tokens."""
        return (
            sum(math.prod(field.dims) * FIELD_DTYPES[field.dtype].itemsize for field in self.fields) or None
        )

    @property
    def meaning(self) -> object:
        """What a payload's bytes stand for: the fields' types, or the tokenizer's digest."""
        return [(field.name, field.dtype, field.dims) for field in self.fields] or self.tokenizer


def make_recipe(
    file: ListedFile, found: Sequence[str] | None, resources: Resources, form_of: FormOf = lambda _: "other"
) -> Recipe:
    """The recipe for a file whose columns are `found`, which is None if it shows none."""
    settings = file.settings
    tokenizer = resources.tokenizer
    preprocess = resources.preprocess(settings)
    digest = preprocess.digest if preprocess else None
    recipe = Recipe(format=file.format, options=file.options, preprocess=digest)
    if settings.fields:
        for field in settings.fields:
            require(file, found, field.column, f"the field {field.name!r}")
        return replace(recipe, fields=tuple(settings.fields))
    roles = find_roles(file, found, form_of, lambda: resources.has_template(settings))
    is_chat = holds_conversations(roles, form_of)
    if tokenizer and roles.keys() & {"text", "prompt", "messages", "chosen"}:
        roles["tokenizer"] = tokenizer.file_digest
        roles["added_tokens"] = tokenizer.digest if tokenizer.changed_tokens else None
    elif roles.keys() & {"text", "messages", "chosen"}:
        raise PlanfeedError(
            f"{file.path} holds text, so the config needs a `tokenizer`: a hub name, a folder, a "
            "tokenizer.json, or `bytes`."
        )
    recipe = replace(recipe, **roles)
    if settings.split_turns and found is not None and not recipe.messages:
        raise PlanfeedError(
            f"{file.path} holds no conversations, so `split_turns` does not apply. Set it only on the "
            "sources or inputs that do."
        )
    if recipe.holds_examples:
        return _with_targets(recipe, file, resources, is_chat=is_chat)
    if LAYOUTS[settings.layout].separates_context:
        raise PlanfeedError(
            f"{file.path} holds documents or tokens, and an encoder-decoder needs a context and a target. "
            "Give `prompt` and `response`, `messages`, or `turns`."
        )
    if settings.special_tokens and recipe.text and tokenizer:
        if not tokenizer.special_text:
            raise PlanfeedError(
                f"{file.path}: `special_tokens` is true, and the tokenizer has no special token that a text "
                "could spell. Unset it, or use a tokenizer that has them."
            )
        recipe = replace(recipe, special_tokens=True)
    before, after = _added_ids(settings, tokenizer, bos=bool(recipe.text), eos=bool(recipe.text))
    return replace(recipe, strip=tuple(sorted(set(settings.strip_tokens))), before=before, after=after)


def _with_targets(recipe: Recipe, file: ListedFile, resources: Resources, *, is_chat: bool) -> Recipe:
    """Complete the recipe of fine-tuning examples: the template, the added ids, and the targets."""
    settings = file.settings
    tokenizer = resources.tokenizer
    if settings.strip_tokens:
        raise PlanfeedError(f"{file.path} holds examples, to which `strip_tokens` does not apply. Unset it.")
    if settings.special_tokens is False and recipe.tokenizer:
        raise PlanfeedError(
            f"{file.path} holds examples, in which text that spells a special token always becomes that "
            "token. Leave `special_tokens` out, or remove such text with `preprocess`."
        )
    separates_context = LAYOUTS[settings.layout].separates_context
    is_text = not (is_chat or recipe.turns)
    wants_eos = separates_context or bool(tokenizer and not is_chat)
    before, after = _added_ids(settings, tokenizer, bos=is_text, eos=wants_eos)
    if is_chat:
        template = resources.template(settings)
        if not (template.has_stop or after or settings.eos is False):
            raise PlanfeedError(
                f"{file.path}: the chat template ends the last response with no stop token, so the model "
                "would not learn to stop. Set `eos` to true or an id to add one, or to false to do without."
            )
        recipe = replace(
            recipe, template=template.digest, roles=settings.roles, split_turns=settings.split_turns
        )
    prompts = settings.target_prompts
    return replace(
        recipe,
        before=before,
        eos=after[0] if after else None,
        after=tokenizer.after if tokenizer and recipe.chosen and is_text else (),
        last_only=settings.target_responses == "last" and not separates_context,
        min_prompt=None if prompts == "none" else int(prompts.partition(">=")[2] or 0),
        encoder_decoder=separates_context,
        context_end=tokenizer.after if separates_context and tokenizer and recipe.prompt else (),
    )


def _added_ids(
    settings: Input, tokenizer: Tokenizer | None, *, bos: bool, eos: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids to add before and after a record. `bos` and `eos` are the defaults for those settings."""

    def resolve(name: str, asked: bool | int, known: int | None) -> tuple[int, ...]:
        if asked is not True:
            return () if asked is False else (asked,)
        if known is None:
            owner = "the tokenizer names none" if tokenizer else "there is no tokenizer"
            raise PlanfeedError(
                f"Records need {name.upper()} added, and {owner}. Set `{name}` to an id, or to false."
            )
        return (known,)

    if tokenizer and tokenizer.bos and (settings.bos is True or (settings.bos is None and bos)):
        before = tokenizer.bos
    else:
        asked = False if settings.bos is None else settings.bos
        before = resolve("bos", asked, tokenizer.named_bos if tokenizer else None)
    asked = eos if settings.eos is None else settings.eos
    return before, resolve("eos", asked, tokenizer.eos if tokenizer else None)
