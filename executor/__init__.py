"""The online half: a plan becomes each rank's batches. Start with loader.py.

For each batch, `Loader` asks schedule.py which rows it holds, and a collator (collate/) fills its arrays
through a reader (read/ for local files, cache/ for buckets and baked plans).

ranks.py        which rank this process is
prefetch.py     building batches on a thread
checkpoint.py   the position, as JSON
pickling.py     copies of a loader; released_pickles.py reads those of the first release
trace.py        the record of what was handed over
view.py         going through a whole plan, for audits
lightning.py    a callback that keeps Lightning on the plan's steps
torch/          the loader for PyTorch
transformers/   Hugging Face trainers that read a plan
"""

from planfeed.executor.batch import Batch
from planfeed.executor.loader import Loader

__all__ = ["Batch", "Loader"]
