"""Small tools that know nothing of plans. Start with hashing.py, on which every order rests.

jit.py           the decorators that compile kernels; intrinsics.py and kernel_cache.py serve them
hashing.py       the hashes behind orders, digests and checksums
arrays.py        the `Array` type, and two operations that NumPy lacks
names.py         the parents of a name such as `web/en`
parallel.py      daemon threads: pools, parallel maps and a shared memo
stopping.py      how Ctrl-C reaches those threads
tasks.py         tasks on an executor that the user gives, such as a Dask cluster's
machine.py       the cores, memory and disk that this process may use
values.py        checks of single values; decode.py turns nested values into typed settings
"""
