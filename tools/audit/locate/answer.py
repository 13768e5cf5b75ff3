"""The answer of `locate`: where a file, a record or a text is trained on, or why it is not."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from planfeed.executor.view import PlanView
from planfeed.tools.audit.locate.locator import Locator
from planfeed.tools.audit.locate.queries import Query, read_queries
from planfeed.tools.audit.locate.wanted import Wanted, matches_of, records_of
from planfeed.tools.named_plan import NamedPlan

_BAKED_NOTE = (
    "A baked plan holds only the tokens that are trained, so a match that lies even partly in others is not "
    "locator. The plan that it was baked from can tell."
)


@contextmanager
def locate(
    named: NamedPlan,
    *,
    file: str | None = None,
    record: int | None = None,
    texts: Sequence[str] = (),
    queries: Path | None = None,
    column: str | None = None,
    ngram: int | None = None,
    limit: int | None = None,
    mesh: dict[str, int] | None = None,
    tokenizer: str | None = None,
) -> Iterator[dict[str, Any]]:
    """What `planfeed locate --json` prints, for a `file` or else for `texts` and `queries`.

    The lists may not fit in memory, so they are iterators. Read them inside the `with`, and in their order.
    """
    view = PlanView(named.open(), mesh)
    wanted: Wanted
    if file:
        asked: list[Query] = [file if record is None else f"{file}, record {record}"]
        wanted = records_of(view.plan, file, record)
    else:
        asked = [*texts, *(read_queries(queries, column) if queries else [])]
        wanted = matches_of(view.plan, asked, ngram, tokenizer)
    with tempfile.TemporaryDirectory(prefix="planfeed-") as scratch:
        locator = Locator(view, wanted, limit, Path(scratch))
        matches = wanted.count_by_query(len(asked))
        summaries = (
            {
                "query": query,
                "matches": matches[number],
                "places": locator.counts[number],
                "first_step": locator.first_steps.get(number),
            }
            for number, query in enumerate(asked)
        )
        yield {
            "places": locator.places(),
            "not_trained": locator.not_trained(),
            "queries": summaries,
            "notes": [_BAKED_NOTE] if view.plan.manifest.baked and not file else [],
        }
