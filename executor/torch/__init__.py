"""The loader for PyTorch. Start with loader.py."""

from planfeed.executor.torch.loader import TorchLoader

__all__ = ["TorchLoader"]
