"""Plant, measure, detect and remove backdoors in neural policies and image classifiers."""

import lazy_loader

__version__ = "0.5.0"

# The names in `__init__.pyi` are imported on first use, so that `doorjamb --help` does not import PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
