"""Pairing an input's attribute files with its data files."""

from collections.abc import Sequence

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.storage.locations import Location

_MOST_SHOWN = 5  # files, in a message


def check_pairing(data: Sequence[Location], attributes: Sequence[Location], key_path: str) -> None:
    """Refuse lists of two lengths, and files whose names show that they are paired wrongly."""
    data_stems, attribute_stems = (list(map(_stem, paths)) for paths in (data, attributes))
    remedy = "Each data file needs one attribute file, in the same sorted order."
    if len(data) != len(attributes):
        longer, others = (data, attribute_stems) if len(data) > len(attributes) else (attributes, data_stems)
        known = set(others)
        unpaired = [path for path in longer if _stem(path) not in known]
        if len(unpaired) != len(longer) - len(others):  # The names do not tell, so go by the order.
            unpaired = list(longer[len(others) :])
        shown = ", ".join(map(str, unpaired[:_MOST_SHOWN])) + " and more" * (len(unpaired) > _MOST_SHOWN)
        raise PlanfeedError(
            f"{key_path}: there are {len(attributes):,} attribute files for {len(data):,} data files, which "
            f"leaves {shown} without a partner. {remedy}"
        )
    by_stem = dict(zip(data_stems, data, strict=True))
    for path, partner, stem in zip(data, attributes, attribute_stems, strict=True):
        if stem != _stem(path) and stem in by_stem:
            raise PlanfeedError(
                f"{key_path}: {partner} would go with {path}, but is named like {by_stem[stem]}. {remedy}"
            )


def _stem(path: Location) -> str:
    return path.name.partition(".")[0]
