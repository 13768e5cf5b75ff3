"""Which of a file's columns the config does not use. Their names alone decide, so no record is read."""

from collections.abc import Collection, Sequence

from planfeed.formats.common.names import parents_of
from planfeed.formats.plan import column_notes as usual
from planfeed.formats.plan.column_notes import UNUSED, ignored_note
from planfeed.planner.ingest.recipe import Recipe

_MOST_LISTED = 100  # of a file's columns. Records whose keys are data may show any number.


def notes_on_columns(found: Sequence[str], recipe: Recipe, stored: Collection[str]) -> list[str]:
    """Notes that list the `found` columns which are neither read nor `stored`, and warn of some."""
    unused = _unused(found, {*recipe.columns, *stored})
    that_matter = _names_that_matter(recipe, {name.lower() for name in found})
    warnings = [ignored_note(name) for name in unused if name.lower() in that_matter]
    if recipe.preprocess:  # `found` is what the function returns, and it may have read any of that.
        return warnings
    return warnings + [UNUSED + name for name in unused[:_MOST_LISTED]]


def _unused(found: Sequence[str], used: set[str]) -> list[str]:
    """The outermost of the dotted paths `found` of which nothing is used.

    >>> _unused(["id", "meta", "meta.url", "meta.lang", "extra", "extra.a"], {"meta.lang"})
    ['id', 'meta.url', 'extra']
    """
    partly_used = {path for name in used for path in parents_of(name, ".")}
    whole = set(found) - partly_used  # Each of these is used, or is not, with all that is inside it.
    outermost = (name for name in found if name in whole and whole.isdisjoint(parents_of(name, ".")))
    return [name for name in outermost if name not in used]


def _names_that_matter(recipe: Recipe, found: set[str]) -> list[str]:
    """The usual names of columns that would change the meaning of records of the recipe's kind."""
    if recipe.fields:
        return []
    names = [*usual.PAIRS, *usual.WEIGHTS, *usual.MEDIA]
    if recipe.tokens and not recipe.masked:
        names += usual.MASKS
    if recipe.holds_examples and recipe.tokenizer:
        names += [*usual.RATINGS, *usual.SYSTEM, *usual.HISTORY]
    if recipe.template:
        names += usual.TOOLS
    reads_alpaca = bool(recipe.text) or "instruction" in map(str.lower, recipe.columns)
    if reads_alpaca and {"instruction", "output"} <= found:
        names += usual.ALPACA
    return names
