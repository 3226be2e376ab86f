"""What `gpufeed doctor` and `gpufeed run` both need to get into a user's script."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpufeed.errors import ConfigError


def read_script(script: str, command: str) -> bytes:
    """Its source, or an error for the user of `gpufeed COMMAND`."""
    if script.lower().endswith((".ipynb", ".yaml", ".yml", ".sh", ".bat")):
        raise ConfigError(
            f"{script} is not a Python script. Give the file that you would run with `python`. For a notebook, make "
            "one with `jupyter nbconvert --to script`. For a pipeline file, use `gpufeed check` or `gpufeed bench`."
        )
    try:
        return Path(script).read_bytes()
    except OSError as error:
        raise ConfigError(
            f"The script {script!r} cannot be read ({error.strerror}). Give the path of a Python file, without "
            f"`python` before it: gpufeed {command} [OPTIONS] train.py [ITS ARGUMENTS]"
        ) from None


def after_import(name: str, then: Callable[[], None]) -> None:
    """Call `then` once the script has imported the module `name`. It may set environment variables before that."""
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _AfterImport(name, then))


class _AfterImport:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._searching = name, then, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_tell(module: types.ModuleType) -> None:
            vars(spec.loader).pop("exec_module", None)
            execute(module)
            sys.meta_path.remove(self)
            self._then()

        spec.loader.exec_module = execute_and_tell
        return spec
