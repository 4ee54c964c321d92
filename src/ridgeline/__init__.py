"""Surrogates with honest error bars, from a few hundred simulation runs."""

import lazy_loader

__version__ = "0.1.0"

# Imported on first use, so that the command can list its tasks without loading torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
