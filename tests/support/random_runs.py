"""Seeded random data and configs. Every token is different, so each tells where it came from."""

import itertools
from dataclasses import dataclass, field

from planfeed.formats import PlanfeedError
from support import numbered, plan, write_jsonl, write_megatron


@dataclass
class Data:
    """`files[source]` lists (path, records); a record is (tokens, is_target)."""

    random: object
    sources: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    ids: object = None

    def __post_init__(self):
        self.ids = itertools.count(self.random.choice([1, 65_000]))

    def add_source(self, name, **options):
        random, inputs = self.random, []
        self.files[name] = []
        for number in range(random.randint(1, 2)):
            kind = random.choice(["plain", "plain", "masked", "megatron"])
            paths = [self._file(name, f"{name}-{number}-{i}", kind) for i in range(random.randint(1, 3))]
            too_long = random.choice([None, None, "split", "truncate", "drop"])
            inputs.append({"files": paths, "too_long": too_long, "min_tokens": random.choice([1, 1, 2])})
        shuffle = random.choice([True, True, False, {"window": random.choice([3, 70])}])
        self.sources[name] = {"inputs": inputs, "shuffle": shuffle, **options}

    def shards(self, config):
        """As the oracle takes them."""
        return [
            (number, records)
            for number, name in enumerate(config["sources"])
            for _, records in self.files[name]
        ]

    def _file(self, source, stem, kind):
        random, records = self.random, []
        for length in [
            2,
            *(random.choice([0, 1, 3, 4, 5, 8, 9, 13, 40]) for _ in range(random.randint(0, 14))),
        ]:
            is_target = [kind != "masked" or not records or random.random() < 0.5 for _ in range(length)]
            records.append(([next(self.ids) for _ in range(length)], is_target))
        if kind == "megatron":
            path = write_megatron(stem, [[tokens[:2], tokens[2:]] for tokens, _ in records], "<i4")
        elif kind == "masked":
            path = write_jsonl(
                f"{stem}.jsonl", [{"tokens": t, "loss_mask": list(map(int, m))} for t, m in records]
            )
        else:
            path = write_jsonl(f"{stem}.jsonl", [{"tokens": tokens} for tokens, _ in records])
        self.files[source].append((path, records))
        return path


def random_stage(random, names):
    mix = {name: random.choice([0, 0.1, 1, 1, 2.5, 7]) for name in names} | {random.choice(list(names)): 1}
    stage = {
        "mix": mix,
        "mix_by": random.choice(["tokens", "tokens", "rows"]),
        "seq_len": random.choice([4, 8, 8, 12, 32]),
        "global_batch_size": random.choice(
            [4, 4, 8, {"start": 4, "end": 12, "increment": 4, "every_steps": 2}]
        ),
        "packing": random.choice(["best_fit", "concat", "none"]),
        "align": random.choice([1, 1, 1, 2, 4]),
        "batching": random.choice(["mixed", "mixed", "per_source"]),
    }
    if random.random() < 0.6:
        return stage | {"steps": random.randint(1, 12)}
    return stage | {"epochs": random.randint(1, 2), "drop_last": random.random() < 0.5}


def random_run(random):
    data = Data(random)
    for name in random.sample("klmn", random.randint(1, 3)):
        data.add_source(name)
    config = {
        "seed": random.randrange(1000),
        "pad_id": random.choice([0, 7]),
        "pack_window": random.choice([1, 4, 11, 65_536]),
        "sources": dict(data.sources),
        "stages": [random_stage(random, data.sources) for _ in range(random.randint(1, 3))],
    }
    return data, config


def random_selective_run(random):
    """A run that also repeats, chooses, holds out, excludes and skips."""
    data, config = random_run(random)
    for name, source in config["sources"].items():
        for each in source["inputs"]:
            each.update(random.choice([{}, {"repeat": 2}, {"repeat": 1.5}, {"choose": 3}, {"choose": 25}]))
        # So that no selection leaves the source empty.
        records = [([next(data.ids) for _ in range(3)], [True] * 3) for _ in range(12)]
        path = write_jsonl(f"{name}-kept.jsonl", [{"tokens": tokens} for tokens, _ in records])
        source["inputs"].append({"files": path})
        data.files[name].append((path, records))
    for stage in config["stages"]:
        path, records = random.choice(data.files[random.choice(list(data.files))][:-1])
        some = random.sample(range(len(records)), random.randint(1, len(records)))
        stage["exclude"] = random.choice([[], [path], [{"file": path, "records": some}]])
    config["holdout"] = random.choice([{}, {"val": 0.2}, {"val": 0.1, "test": 0.15}])
    if config["stages"][0].get("steps", 0) > 3:
        config["skip_steps"] = [[1, random.randint(2, 3)]]
    return data, config


def random_single_record_run(random, layout):
    """A run whose rows hold one record each. Also returns each file's records, as pairs of token lists."""
    ids, files = itertools.count(3), {}
    for name in random.sample("klmn", random.randint(1, 3)):
        lengths = [(random.randint(1, 9), random.randint(1, 9)) for _ in range(random.randint(12, 30))]
        files[name] = [[[next(ids) for _ in range(size)] for size in pair] for pair in lengths]
    sources = {
        name: {
            "files": write_jsonl(
                f"{name}.jsonl", [{"first": a, "turns": [{"input_ids": a, "labels": b}]} for a, b in records]
            ),
            "repeat": random.choice([None, 1.5]),
            "shuffle": random.choice([True, False, {"window": 5}]),
        }
        for name, records in files.items()
    }
    stages = [
        {key: stage[key] for key in stage.keys() - {"seq_len", "packing", "align"}}
        for stage in (random_stage(random, sources) for _ in range(random.randint(1, 3)))
    ]
    config = {"seed": random.randrange(1000), "sources": sources, "stages": stages}
    if layout == "fields":
        config["fields"] = [{"name": "first", "dtype": "i32", "length": 6, "pad": -1}]
    else:
        config |= {"layout": layout, "seq_len": random.choice([4, 8, 12]), "eos": 2, "pad_id": 0}
        for source in sources.values():
            source["turns"] = "turns"
    return list(files.values()), config


def random_changing_stage(random, names):
    def mix():
        return {name: random.choice([0, 0.1, 1, 2.5]) for name in names} | {random.choice(names): 1}

    stage = {
        "steps": random.randint(1, 8),
        "mix": mix(),
        "mix_by": random.choice(["tokens", "tokens", "rows"]),
        "seq_len": random.choice([4, 8, 16, 64]),
        "global_batch_size": random.choice([4, 4, {"start": 4, "end": 8, "increment": 4, "every_steps": 3}]),
        "packing": random.choice(["best_fit", "concat", "none"]),
        "order_version": random.choice([None, 1, 2, 2]),
    }
    stage |= random.choice([{}, {"ramp_to": mix()}])
    stage |= random.choice([{}, {}, {"balance": {"group": 2}}, {"batching": "per_source"}])
    return stage | random.choice([{}, {}, {"where": {random.choice(names): "score > 0"}}])


def random_changing_run(random):
    """The lengths of each source's records, and a config whose stages ramp and change everything."""
    lengths = {
        name: [2, *random.choices([1, 3, 4, 7, 13, 40, 70], k=random.randint(20, 90))] for name in "abc"
    }
    sources = {}
    for name, own in lengths.items():
        records = [{"tokens": tokens, "score": (n + 1) % 3} for n, tokens in enumerate(numbered(own))]
        too_long = random.choice(["split", "truncate", "drop"])
        sources[name] = {"files": write_jsonl(f"{name}.jsonl", records), "too_long": too_long}
        sources[name] |= random.choice([{}, {}, {"repeat": 2}])
    config = {
        "seed": random.randrange(1000),
        "order_version": random.choice([1, 2]),
        "pack_window": random.choice([3, 20, 65_536]),
        "sources": sources,
        "stages": [random_changing_stage(random, list(sources)) for _ in range(random.randint(2, 4))],
    }
    return list(lengths.values()), config


def plan_leniently(config, output="plan"):
    """Plan, padding the last step of each `epochs` stage that random data leaves without a whole one."""
    while True:
        try:
            return plan(output, **config)
        except PlanfeedError as error:
            if "has no steps" not in str(error):
                raise
            stage = config["stages"][int(str(error).split()[1].removeprefix("stage"))]
            assert stage["drop_last"]
            stage["drop_last"] = False
