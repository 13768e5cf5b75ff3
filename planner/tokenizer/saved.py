"""Keeps each tokenizer in the store beside its shards, so that an audit needs neither hub nor config."""

from contextlib import suppress
from pathlib import Path

from planfeed.formats.errors import PlanfeedError
from planfeed.formats.plan.directory import Plan
from planfeed.formats.shards.store import Store, tokenizer_name
from planfeed.formats.storage.locations import first_present
from planfeed.planner.tokenizer.files import MAIN
from planfeed.planner.tokenizer.load import Tokenizer, load_tokenizer


def save_tokenizer(tokenizer: Tokenizer, store: Store) -> None:
    """Copy a tokenizer into the store, unless it is there already or the store is read-only."""
    if not tokenizer.files:
        return
    store.use([tokenizer_name(tokenizer.digest)])
    folder = store.root / tokenizer_name(tokenizer.digest)
    if not (folder / MAIN).is_file():
        with suppress(PlanfeedError), store.publishing(folder, MAIN) as draft:
            for name, content in tokenizer.saved_files.items():
                (draft / name).write_bytes(content)


def tokenizer_of(plan: Plan, asked: str | None) -> Tokenizer | None:
    """The tokenizer named `asked`, or else the plan's saved one. None if the plan was made without one."""
    if asked:
        return load_tokenizer(asked, Path.cwd(), plan.storage)
    digest = plan.manifest.settings["tokenizer_digest"]
    if digest is None:
        return None
    if digest == "bytes":
        return load_tokenizer("bytes", Path.cwd(), plan.storage)
    file = first_present([root / tokenizer_name(digest) / MAIN for root in plan.store_folders])
    if not file.is_file():
        raise PlanfeedError(f"{file} is missing. Give --store if that has moved, or else --tokenizer.")
    tokenizer = load_tokenizer(str(file), Path.cwd(), plan.storage)
    if tokenizer.digest != digest:
        raise PlanfeedError(f"{file} is damaged. Delete its folder and plan again, or give --tokenizer.")
    return tokenizer
