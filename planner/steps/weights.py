"""A stage's mix becomes a whole-number weight for each source."""

import decimal
import math
from collections.abc import Mapping
from fractions import Fraction

from planfeed.formats.errors import PlanfeedError
from planfeed.planner.catalog.build import Catalog
from planfeed.planner.catalog.stage_filter import StageFilter, epoch_size
from planfeed.planner.config.groups import late_sources, sources_by_name
from planfeed.planner.config.mix import Mix, MixEntry, entries_of
from planfeed.planner.config.run import Config
from planfeed.planner.config.schema import exact

_MOST_WEIGHT = 2**62
# Powers are worked out to 40 digits and kept to 24, so one that is a short decimal comes out exact.
_DECIMALS = decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN, Emin=-99, Emax=99, traps=[])
_LARGEST_POWER = 10**24


class Weigher:
    """Resolves the mixes of one run. It measures a source again only when a stage's filter differs."""

    def __init__(self, config: Config, catalog: Catalog) -> None:
        self._config = config
        self._catalog = catalog
        self._sources_of = sources_by_name(config.sources)
        self._measured: dict[str, tuple[StageFilter, int]] = {}

    def whole_weights(
        self, stage: int, filters: Mapping[str, StageFilter], mix: Mix | None, key: str = "mix"
    ) -> dict[str, int]:
        """A stage's mix as integers in lowest terms, without the sources that get no share.

        `filters` are the stage's, by source, and `key` is where the stage has the mix.
        """
        late = late_sources(self._config, stage)
        shares: dict[str, Fraction] = {}
        for entry in entries_of(mix or self._mix_by_size(filters), f"stages[{stage}].{key}"):
            if not entry.share or entry.has_inner_mix:
                continue
            if entry.name in self._config.sources:
                shares[entry.name] = entry.share
            else:
                members = [name for name in self._sources_of[entry.name] if name not in late]
                shares |= _divide(entry, {name: self._size(name, filters[name]) for name in members})
        denominator = math.lcm(*(share.denominator for share in shares.values()))
        # Rounding to 62 bits moves a share by less than one token in 10^18.
        total_weight = min(denominator, _MOST_WEIGHT)
        return {name: max(1, math.floor(share * total_weight)) for name, share in shares.items()}

    def _mix_by_size(self, filters: Mapping[str, StageFilter]) -> Mix:
        """The mix of a stage that gives none.

        An empty source gets a weight too, so that it is reported, unless `split_by` made it.
        """
        return {
            name: (self._catalog.sources[name].size or 1)
            if name == listed
            else self._size(name, filters[name])
            for name, listed in self._catalog.membership.listed_as.items()
        }

    def _size(self, source: str, stage_filter: StageFilter) -> int:
        if source not in self._measured or not stage_filter.keeps_same_records(self._measured[source][0]):
            self._measured[source] = stage_filter, epoch_size(self._catalog, source, stage_filter).tokens
        return self._measured[source][1]


def _divide(group: MixEntry, sizes: dict[str, int]) -> dict[str, Fraction]:
    """Divide a group's share among its members, by their sizes."""
    weights = {name: size for name, size in sizes.items() if size}
    if not weights:
        raise PlanfeedError(
            f"{group.key_path}: no source of this group has a record to train on in this stage. Check its "
            "`where` and exclusions, or take it out of the mix."
        )
    if group.temperature and group.temperature != 1:
        largest = max(weights.values())
        exponent = 1 / exact(group.temperature)
        weights = {name: _power(Fraction(size, largest), exponent) for name, size in weights.items()}
    total = sum(weights.values())
    return {name: group.share * weight / total for name, weight in weights.items()}


def _power(base: Fraction, exponent: Fraction) -> int:
    """`base ** exponent` in units of 1 / _LARGEST_POWER, and at least 1.

    A float's power differs between machines. A decimal's `ln` and `exp` are correctly rounded on all.
    """
    with decimal.localcontext(_DECIMALS):
        logarithm = (decimal.Decimal(base.numerator) / base.denominator).ln()
        power = (logarithm * exponent.numerator / exponent.denominator).exp()
        return max(1, round(power * _LARGEST_POWER))
