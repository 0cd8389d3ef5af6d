"""Loading a user's function that a setting names."""

import pkgutil
import runpy
import sys
from pathlib import Path
from typing import Any

from stepsift.errors import StepsiftError


def load_function(name: str) -> Any:
    """Load `module:function` or `path/file.py:function`. Modules are also found in the working directory."""
    module, _, attribute = name.rpartition(":")
    path = Path(module).expanduser() if module.endswith(".py") else None
    if (search_path := str((path.parent if path else Path()).resolve())) not in sys.path:
        sys.path.append(search_path)
    try:
        # A file is run by its path, since an installed module may have the same name.
        return runpy.run_path(str(path))[attribute] if path else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, KeyError, OSError, SyntaxError, ValueError) as error:
        raise StepsiftError(
            f"Cannot load {name} ({type(error).__name__}: {error}). Write module:function or file.py:function."
        ) from error
