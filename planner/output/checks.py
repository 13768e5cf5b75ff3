"""The conditions that a plan must meet to be written: `checks:`, and an expected fingerprint."""

from collections.abc import Iterator

from planfeed.formats.errors import CheckFailedError
from planfeed.formats.plan.manifest import Manifest
from planfeed.planner.config.run import Checks


def enforce(checks: Checks, expect: str | None, manifest: Manifest) -> None:
    """Raise `CheckFailedError` with every condition that the plan fails."""
    if failures := list(_failures(checks, expect, manifest)):
        raise CheckFailedError("No plan was written:" + "".join(f"\n  {failure}" for failure in failures))


def _failures(checks: Checks, expect: str | None, manifest: Manifest) -> Iterator[str]:
    if expect is not None and expect.strip().lower() != manifest.fingerprint:
        yield (
            f"The fingerprint is {manifest.fingerprint}, and {expect} was expected. Plan without --expect, "
            "and `planfeed diff` against the old plan says why."
        )
    if checks.max_padding is not None and manifest.padding > checks.max_padding:
        yield f"checks.max_padding is {checks.max_padding}, and the padding is {manifest.padding:.6g}."
    imbalance = manifest.imbalance.after if manifest.imbalance else 1
    if checks.max_imbalance is not None and imbalance > checks.max_imbalance:
        yield f"checks.max_imbalance is {checks.max_imbalance}, and the imbalance is {imbalance}."
    if checks.max_dropped is None:
        return
    for name, account in (manifest.sources | manifest.groups).items():
        dropped_shares = {
            "tokens to truncation and filters": account.lost,
            "records as bad": account.notes.get("bad_records", 0) / max(1, account.records),
        }
        for what, share in dropped_shares.items():
            if share > checks.max_dropped:
                yield (
                    f"checks.max_dropped is {checks.max_dropped}, and source {name} loses {share:.6g} of its "
                    f"{what}."
                )
