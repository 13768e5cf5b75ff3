"""Writers of each format, from its published layout and with none of planfeed's code."""

import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import struct
from pathlib import Path

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
import zstandard

from support import write_megatron

COMPRESSORS = {
    ".gz": gzip.compress,
    ".zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    ".zstd": zstandard.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


def save(name, data):
    """Write text or bytes, compressed if the name says so."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    data = data.encode() if isinstance(data, str) else data
    path.write_bytes(COMPRESSORS.get(path.suffix.lower(), bytes)(data))
    return str(name)


def jsonl(name, records):
    return save(name, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))


def json_array(name, records, indent=None):
    return save(name, json.dumps(records, indent=indent))


def delimited(name, records, delimiter=","):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(records[0])
    for record in records:
        writer.writerow(value if isinstance(value, str) else json.dumps(value) for value in record.values())
    return save(name, text.getvalue())


def parquet(name, records, **options):
    pq.write_table(as_table(records), name, **options)
    return name


def arrow(name, records, new=pa.ipc.new_file, rows=3, **options):
    table = as_table(records)
    with new(str(name), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=rows)
    return str(name)


def as_table(records):
    return records if isinstance(records, pa.Table) else pa.Table.from_pylist(records)


def saved_to_disk(name, records):
    """The files' names sort against the order of the rows, and a cache lies beside them."""
    files = {"data-b.arrow": records[:2], "data-a.arrow": records[2:]}
    save(f"{name}/state.json", json.dumps({"_data_files": [{"filename": file} for file in files]}))
    save(f"{name}/dataset_info.json", "{}")
    for file, some in (files | {"cache-1f.arrow": records}).items():
        arrow(f"{name}/{file}", some, pa.ipc.new_stream)
    return name


def zstf(name, records, **options):
    frames = [zstandard.ZstdCompressor(**options).compress(msgpack.packb(record)) for record in records]
    return save(name, b"".join(struct.pack(">Q", len(frame)) + frame for frame in frames))


def mds_value(encoding, value):
    if encoding == "ndarray:int32":
        return struct.pack("<BI", 1 * 4 + 2, len(value)) + np.array(value, "<i4").tobytes()
    return {"str": str.encode, "json": lambda v: json.dumps(v).encode()}.get(encoding, bytes)(value)


def mds(name, records, encodings=None, compression="", per_shard=4, hashes=("sha1", "xxh64")):
    encodings = encodings or {key: "str" if isinstance(v, str) else "json" for key, v in records[0].items()}
    names = sorted(encodings)
    columns = {
        "column_names": names,
        "column_encodings": [encodings[key] for key in names],
        "column_sizes": [None] * len(names),
    }
    shards = []
    for number, first in enumerate(range(0, len(records), per_shard)):
        samples = []
        for record in records[first : first + per_shard]:
            values = [mds_value(encodings[key], record[key]) for key in names]
            samples.append(struct.pack(f"<{len(names)}I", *map(len, values)) + b"".join(values))
        header = json.dumps(columns).encode()
        offsets = np.cumsum([4 * (len(samples) + 2) + len(header), *map(len, samples)])
        raw = np.array([len(samples), *offsets], "<u4").tobytes() + header + b"".join(samples)
        basename = f"shard.{number:05}.mds"
        stored = Path(save(f"{name}/{basename}{compression}", raw)).read_bytes()
        zipped = described(basename + compression, stored, hashes) if compression else None
        entry = {"format": "mds", "samples": len(samples), "raw_data": described(basename, raw, hashes)}
        shards.append(columns | entry | {"zip_data": zipped})
    save(f"{name}/index.json", json.dumps({"shards": shards, "version": 2}))
    return name


def described(basename, data, hashes):
    digests = {
        name: (getattr(hashlib, name, None) or getattr(xxhash, name))(data).hexdigest() for name in hashes
    }
    return {"basename": basename, "bytes": len(data), "hashes": digests}


def fms_arrow(name, documents):
    schema = pa.schema([("tokens", pa.uint32())])
    with pa.ipc.new_file(str(name), schema) as writer:
        for document in documents:
            writer.write(pa.record_batch([document], schema=schema))
    return str(name)


def joined(documents, dtype="<u2"):
    return np.array([token for document in documents for token in document], dtype)


def llm_c(name, tokens, magic=20240520):
    return save(name, struct.pack("<3i", magic, 1, len(tokens)).ljust(1024, b"\0") + tokens.tobytes())


def npy(name, array):
    np.save(name, array)
    return name


def datatrove(name, documents, dtype="<u2"):
    save(f"{name}.index", np.cumsum([len(document) for document in documents], dtype="<u8").tobytes())
    width, count = np.dtype(dtype).itemsize, sum(map(len, documents))
    save(f"{name}.metadata", f"a|b|{width}\n{count}\n{count} T")
    return save(name, joined(documents, dtype).tobytes())


def dolma(name, documents):
    ends = np.cumsum([len(document) for document in documents]).tolist()
    rows = [f"{start},{end},id{end},a.jsonl,1\n" for start, end in zip([0, *ends], ends, strict=False)]
    save(name.replace(".npy", ".csv.gz"), "".join(rows))
    return {"files": save(name, joined(documents).tobytes()), "dtype": "uint16"}


# Each takes records, and gives a source. Those that can hold an object inside a record come first.
NESTED = {
    "jsonl": lambda records: jsonl("a.jsonl", records),
    "jsonl.gz": lambda records: jsonl("a.jsonl.gz", records),
    "jsonl.zst": lambda records: jsonl("a.jsonl.zst", records),
    "jsonl.bz2": lambda records: jsonl("a.jsonl.bz2", records),
    "jsonl.xz": lambda records: jsonl("a.jsonl.xz", records),
    "json": lambda records: json_array("a.json", records),
    "indented json": lambda records: json_array("b.json", records, indent=2),
    "lines in json": lambda records: jsonl("c.json", records),
    "objects in json": lambda records: save("d.json", "\n".join(json.dumps(r, indent=1) for r in records)),
    "parquet": lambda records: parquet("a.parquet", records, row_group_size=4, write_page_checksum=True),
    "arrow file": lambda records: arrow("a.arrow", records),
    "arrow stream": lambda records: arrow("b.arrow", records, pa.ipc.new_stream),
    "feather": lambda records: arrow("a.feather", records, compression="lz4"),
    "save_to_disk": lambda records: saved_to_disk("saved", records),
    "mds": lambda records: mds("mds", records),
    "mds.zstd": lambda records: mds("zipped", records, compression=".zstd"),
    "zstf": lambda records: zstf("a.msgpack.zstf", records),
    "zstf, no sizes": lambda records: zstf("b.msgpack.zstf", records, write_content_size=False),
}
RECORD_FORMATS = NESTED | {
    "csv": lambda records: delimited("a.csv", records),
    "tsv": lambda records: delimited("a.tsv", records, "\t"),
}

# Each takes documents that end in token 0, and gives a source.
TOKEN_FORMATS = {
    "megatron": lambda documents: write_megatron("m", [[document] for document in documents]),
    "datatrove": lambda documents: datatrove("a.ds", documents),
    "wide datatrove": lambda documents: datatrove("b.ds", documents, "<u4"),
    "fms-fsdp": lambda documents: fms_arrow("fms.arrow", documents),
    "dolma": lambda documents: dolma("dolma.npy", documents),
    "npy": lambda documents: {"files": npy("a.npy", joined(documents, "<i8")), "separator": 0},
    "olmo": lambda documents: {
        "files": save("olmo.npy", joined(documents, "<u4").tobytes()),
        "dtype": "uint32",
        "separator": 0,
    },
    "nanogpt": lambda documents: {
        "files": save("train.bin", joined(documents).tobytes()),
        "dtype": "uint16",
        "separator": 0,
    },
    "llm.c": lambda documents: {"files": llm_c("c.bin", joined(documents)), "separator": 0},
    "wide llm.c": lambda documents: {"files": llm_c("d.bin", joined(documents, "<u4")), "separator": 0},
}


def with_keys(source, **keys):
    return (source if isinstance(source, dict) else {"files": source}) | keys


def texts_of(records):
    """Records of the `bytes` tokenizer as text. Each must end in EOS."""
    assert all(record[-1] == 256 for record in records)
    return [bytes(record[:-1]).decode() for record in records]


def notes_of(folder="records-plan"):
    return json.loads(Path(folder, "plan.json").read_text())["sources"]["data"]["notes"]
