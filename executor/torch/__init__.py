"""The loader for PyTorch. Start with loader.py.

loader.py        `TorchLoader`, which joins the rest
workers.py       sharing out batches among a `DataLoader`'s workers
accumulation.py  fitting a trainer that accumulates a fixed number of batches
prepared.py      refusing to be sharded again by accelerate
device.py        tensors, and their copies to the device
broadcast.py     one rank reads for its model-parallel group
conventions.py   the keys and shapes that each trainer takes
"""

from planfeed.executor.torch.loader import TorchLoader

__all__ = ["TorchLoader"]
