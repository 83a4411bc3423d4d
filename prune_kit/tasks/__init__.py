"""What a model's outputs mean. Each task is a file here, and nothing outside reads a meaning from a shape."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):  # a task registers itself as its file is imported
    import_module(f"{__name__}.{_module.name}")
