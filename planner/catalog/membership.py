"""Which source a record belongs to. Its shard says that, unless the shard's source has `split_by`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from msgspec.structs import replace

from planfeed.formats.common.arrays import Array
from planfeed.planner.config.parse import check_names
from planfeed.planner.config.run import Config
from planfeed.planner.ingest.ingested_file import IngestedFile

MEMBER = np.dtype(np.uint16)  # a member's number in its group


@dataclass(frozen=True)
class Membership:
    # For each of the plan's sources, in order, the source that the config lists: itself, or its group.
    listed_as: dict[str, str]
    first_sources: Array  # by shard: the number of its source, or of its group's first member
    first_records: Array  # by shard: where its records start in `members`, or -1 if it is not split
    members: Array  # of MEMBER, for each record of the shards that are split

    @classmethod
    def of(cls, files: Sequence[IngestedFile], groups: Mapping[str, list[str]], members: Array) -> Self:
        """`groups` has the members' names, for each source with `split_by`."""
        listed_as: dict[str, str] = {}
        first_source = {}
        for source in dict.fromkeys(file.source for file in files):
            first_source[source] = len(listed_as)
            listed_as |= dict.fromkeys(groups.get(source, [source]), source)
        is_split = np.array([file.source in groups for file in files], bool)
        records = np.array([file.shard.records for file in files], np.int64) * is_split
        first_sources = np.array([first_source[file.source] for file in files], np.uint32)
        return cls(listed_as, first_sources, np.where(is_split, np.cumsum(records) - records, -1), members)

    @property
    def is_split(self) -> bool:
        return len(self.members) > 0

    def sources_of(self, slices: Array) -> Array:
        """The number of each slice's source."""
        sources = self.first_sources[slices["shard"]]
        if self.is_split:
            firsts = self.first_records[slices["shard"]]
            is_split = firsts >= 0
            sources[is_split] += self.members[firsts[is_split] + slices["record"][is_split]]
        return np.asarray(sources)

    def applied_to(self, config: Config) -> Config:
        """The config with each source that has `split_by` replaced by its members."""
        if not self.is_split:
            return config
        unsplit = {name: replace(source, split_by=None) for name, source in config.sources.items()}
        config = replace(config, sources={name: unsplit[listed] for name, listed in self.listed_as.items()})
        check_names(config)  # A misspelled member shows only once the members are known.
        return config


NO_MEMBERSHIP = Membership.of([], {}, np.zeros(0, MEMBER))
