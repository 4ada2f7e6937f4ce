"""A module for each library whose private names we use. A name that a release lacks is a clear error."""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any


def _missing(name: str, module: str) -> RuntimeError:
    library = module.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "as installed")
    return RuntimeError(
        f"lora_fused needs {name}, which {library} {version} does not have. Upgrade lora-fused, or install "
        f"a release of {library} that it supports."
    )


@functools.cache
def private(path: str) -> Any:
    """What "module:name" names, imported at its first use."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _missing(path.replace(":", "."), path) from error


@contextlib.contextmanager
def importing(library: str) -> Iterator[None]:
    """For classes that a whole module builds on."""
    try:
        yield
    except ImportError as error:
        raise _missing(f"a name ({error})", library) from error


def require(owner: object, library: str, *names: str) -> None:
    """For what we read from an object or override in its class. A renamed method would go silently unused."""
    kind = owner if isinstance(owner, type) else type(owner)
    for name in names:
        if not hasattr(kind, name) and name not in vars(owner):
            raise _missing(f"{kind.__name__}.{name}", library)
