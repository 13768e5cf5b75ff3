"""Files on a disk or at a URL. Start with locations.py. No client library is imported before a URL is used.

locations.py       `Location`, a `Path` or a `Remote`, and the functions that take either
remote.py          `Remote`, which adds retries (retry.py) and version pinning to a client
ranged_file.py     a `Remote` as a file object, to read a part of it
client.py          the protocol of a client, and its errors; connections.py picks the client for a URL
s3_client.py       the client for S3
fsspec_client.py   the client for any other scheme; services.py tunes it for HTTP, GCS, Azure and the Hub
settings.py        `Storage`, the user's settings and login
atomic.py          publishing files whole or not at all
digests.py         the digests of whole files
checked_json.py    JSON that holds its own checksum
npy.py             NPY files, written in chunks and read without parsing
"""
