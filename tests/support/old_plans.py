"""Plans of format version 1, made from those of version 2 by what docs/formats.md says of the two."""

import json
from pathlib import Path

import numpy as np
import xxhash


def reseal(folder, manifest):
    """Write a plan.json with a right checksum."""
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    text = json.dumps([body], sort_keys=True, separators=(",", ":"))
    sealed = body | {"checksum": xxhash.xxh3_128_hexdigest(text.encode())}
    Path(folder, "plan.json").write_text(json.dumps(sealed, indent=1) + "\n")


def to_version_1(folder):
    """Rewrite a plan that is not baked, in place."""
    folder = Path(folder)
    manifest = json.loads((folder / "plan.json").read_text())
    key = np.uint64(int(manifest.pop("checksum_key"), 16)).view(np.int64)
    np.load(folder / "checksums.npy", mmap_mode="r+")[:] ^= key
    np.load(folder / "steps.npy", mmap_mode="r+")[:, 3] ^= key

    lines = [json.loads(line) for line in (folder / "shards.jsonl").read_text().splitlines()]
    if manifest.pop("exclusions"):
        for stage, shard, record, _ in sorted(np.load(folder / "excluded.list").tolist()):
            lines[shard].setdefault("excluded", []).append([stage, record])
        (folder / "excluded.list").unlink()
    entries, text = np.load(folder / "shards.npy", mmap_mode="r+"), b""
    for entry, line in zip(entries, lines, strict=True):
        encoded = json.dumps(line).encode() + b"\n"
        entry["line_start"], entry["line_end"] = len(text), len(text) + len(encoded)
        entry["checksum"] = xxhash.xxh3_64_intdigest(entry.tobytes()[:-8] + encoded) >> 1
        text += encoded
    (folder / "shards.jsonl").write_bytes(text)

    del manifest["unkeyed_checksums"]
    names = manifest["files"].keys() - {"excluded.list"}
    files = {name: xxhash.xxh3_128_hexdigest((folder / name).read_bytes()) for name in sorted(names)}
    reseal(folder, manifest | {"format_version": 1, "files": files})
