"""Batches of a corpus from planfeed and from its peers. Each imports what it needs only when called."""

import logging
import os
import struct
import warnings

import corpora
import numpy as np
from corpora import BATCH_SIZE, SEQ_LEN

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
warnings.filterwarnings("ignore", module="megatron")  # about GPU libraries that its datasets do not use
logging.getLogger("zephon").setLevel(logging.ERROR)  # It warns that its cache is not in the usual place.


def record_starts(prefix):
    """Where each record starts among the corpus's tokens, and where the last ends."""
    with open(f"{prefix}.idx", "rb") as index:
        *_, records, _ = struct.unpack("<9sQBQQ", index.read(34))
        return np.concatenate([[0], np.fromfile(index, np.int32, records).cumsum(dtype=np.int64)])


class Records:
    """A corpus as a sequence of records, each a view of the mapped file. No source could cost a peer less."""

    def __init__(self, prefix):
        self._prefix = prefix
        self._tokens = np.asarray(np.memmap(f"{prefix}.bin", np.uint16, "r"))  # A memmap is slow to slice.
        self._starts = memoryview(record_starts(prefix))

    def __len__(self):
        return len(self._starts) - 1

    def __getitem__(self, number):
        return {"input_ids": self._tokens[self._starts[number] : self._starts[number + 1]]}

    def __reduce__(self):
        return Records, (self._prefix,)  # A worker maps the file, instead of receiving a copy.


def unstacked(rows):
    """Batches as tuples of rows."""
    rows = (row for row in rows)  # litdata's dataset is its own iterator, which `zip` would start again.
    return zip(*[rows] * BATCH_SIZE, strict=False)


def plan_of(prefix):
    return prefix.with_name(f"{prefix.name}-plan")


def planfeed(prefix, **options):
    from planfeed.executor import Loader

    return iter(Loader(plan_of(prefix), **options))


def bare(prefix):
    import bare_loop

    return bare_loop.batches(plan_of(prefix), f"{prefix}.bin", BATCH_SIZE, SEQ_LEN)


def megatron_dataset(prefix, cache):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    class Tokenizer:
        vocab_size, eod, unique_identifiers = corpora.EOS + 1, corpora.EOS, "synthetic"

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=corpora.SEQ_LEN,
        blend=([str(prefix)], None),
        split="1,0,0",
        path_to_cache=str(corpora.FOLDER / cache),
        tokenizer=Tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config).build()[0]


def megatron(prefix):
    """Its fastest form: no DataLoader, no workers, and the rows of a batch not even stacked."""
    dataset = megatron_dataset(prefix, "megatron")
    starts = range(0, len(dataset) - BATCH_SIZE + 1, BATCH_SIZE)
    return ([dataset[row] for row in range(start, start + BATCH_SIZE)] for start in starts)


def litdata_folder(prefix):
    """The corpus in litdata's format, cut into rows beforehand."""
    folder = prefix.with_name(f"{prefix.name}-litdata")
    if not (folder / "index.json").exists():
        from litdata import TokensLoader
        from litdata.streaming.cache import Cache

        folder.mkdir(exist_ok=True)
        tokens = np.memmap(f"{prefix}.bin", np.uint16, "r")
        writer = Cache(str(folder), chunk_bytes="64MB", item_loader=TokensLoader())
        for number, row in enumerate(tokens[: len(tokens) // SEQ_LEN * SEQ_LEN].reshape(-1, SEQ_LEN)):
            writer[number] = np.array(row)
        writer.done()
        writer.merge()
    return folder


def litdata(prefix):
    """Its fastest form too: rows stay uint16, and are not stacked."""
    from litdata import StreamingDataset, TokensLoader

    dataset = StreamingDataset(str(litdata_folder(prefix)), item_loader=TokensLoader(SEQ_LEN), shuffle=True)
    return unstacked(dataset)


def grain_rows(prefix):
    """Concatenation, its fastest packing, with no reading threads, as it advises for data in memory."""
    import grain

    grain.config.update("py_permanently_disable_stats", True)
    records = grain.MapDataset.source(Records(prefix)).shuffle(seed=0)
    stream = records.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return grain.experimental.ConcatThenSplitIterDataset(stream, length_struct={"input_ids": SEQ_LEN})


def grain(prefix):
    return unstacked(grain_rows(prefix))


def grain_with_workers(prefix):
    """A worker on each core. They stack the rows, since a batch costs less to send than its rows."""
    import grain

    workers = grain.MultiprocessingOptions(num_workers=os.cpu_count(), per_worker_buffer_size=8)
    return iter(grain_rows(prefix).batch(BATCH_SIZE, drop_remainder=True).mp_prefetch(workers))


def zephon_folder(prefix):
    """The corpus as uncompressed Parquet shards of 10,000 records, with Zephon's index."""
    folder = prefix.with_name(f"{prefix.name}-zephon")
    if not (folder / "index.json").exists():
        import pyarrow as pa
        import pyarrow.parquet as pq
        from zephon.build_index import build_index

        folder.mkdir(exist_ok=True)
        tokens = np.memmap(f"{prefix}.bin", np.uint16, "r")
        records = pa.table({"input_ids": pa.LargeListArray.from_arrays(record_starts(prefix), tokens)})
        for number, shard in enumerate(records.to_batches(10_000)):
            pq.write_table(
                pa.table(shard),
                folder / f"{number}.parquet",
                row_group_size=1024,
                compression="none",
                use_dictionary=False,
            )
        build_index("parquet", folder, progress=False)
    return folder


def zephon_batches(dataset, **options):
    """`wrap` is its fastest packing. Its defaults, of threads and small fetches, are several times slower."""
    from zephon import Pipeline
    from zephon.work import StaticMixtureWorkSource

    source = StaticMixtureWorkSource([dataset], {dataset.name: 1.0}, shuffle_within_shard=True)
    rows = Pipeline(source).fetch(parallelism=1, max_batch=1024).pack_flat(SEQ_LEN, algorithm="wrap")
    return iter(rows.batch(BATCH_SIZE).options(runner="inline", **options))


def zephon(prefix):
    from zephon.io import Dataset, InMemoryShard

    return zephon_batches(Dataset.from_dict("web", {0: InMemoryShard(Records(prefix))}))


def zephon_cache(prefix):
    """Where Zephon keeps the row groups that it has decoded, from one run to the next."""
    return prefix.with_name(f"{prefix.name}-zephon-cache")


def zephon_from_parquet(prefix):
    from zephon.io import Dataset

    dataset = Dataset.from_path("web", str(zephon_folder(prefix)))
    return zephon_batches(dataset, io_options={"parquet": {"rg_cache": {"root": zephon_cache(prefix)}}})
