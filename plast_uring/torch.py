"""`TokenDataset`: a loader for code that insists on a torch `DataLoader`."""

from .adapters.torch import TokenDataset

__all__ = ["TokenDataset"]
