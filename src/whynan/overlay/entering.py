"""Putting this process under an overlay."""

from __future__ import annotations

import atexit
import contextlib
import sys
from typing import Any

from whynan.overlay.native_libraries import library_redirections
from whynan.overlay.os_functions import OsFunctions
from whynan.overlay.replacing import Replacements
from whynan.overlay.standard_library import redirect_standard_library
from whynan.overlay.tree import MergedTree
from whynan.torch_internals.import_hook import after_imports
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Patches

_entered: list[str] = []
_import_hooks = contextlib.ExitStack()
"""Closed by the last `atexit` callback. The redirections stay, because finalizers write files too."""


def enter_folder(folder: str) -> None:
    """Redirect this process's files to a scratch folder, unless they are redirected already."""
    if _entered:
        return
    functions, replacements = OsFunctions(MergedTree(folder)), Replacements()
    _entered.append(folder)
    sys.dont_write_bytecode = True
    redirect_standard_library(functions, replacements)
    _import_hooks.enter_context(after_imports(library_redirections(functions, replacements)))
    atexit.register(_import_hooks.close)
    replacements.update_aliases()
    # A program that sets PYTHONPATH for its workers takes our sitecustomize.py away from them.
    Patches().wrap(
        Patch.SPAWN_DATA, lambda get_data: lambda name: {"whynan_scratch": _EnterOnLoad(), **get_data(name)}
    )


class _EnterOnLoad:
    """Enters the overlay in the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return enter_folder, (_entered[0],)
