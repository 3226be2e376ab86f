"""Find the user's own lines on the stack."""

from __future__ import annotations

import dis
import functools
import glob
import os
import site
import sys
import sysconfig
from types import CodeType, FrameType

import gpufeed
from gpufeed.tools.doctor.record import Place

PACKAGE = os.path.dirname(os.path.abspath(gpufeed.__file__)) + os.sep


class Places:
    """The user's code is the script, and every file that is neither Python's own nor installed."""

    def __init__(self, script: str) -> None:
        folders = [PACKAGE, sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
        folders += _other_installations(script)
        self._libraries = tuple(os.path.normcase(os.path.join(folder, "")) for folder in folders)
        self._known = {script: True}
        self._top = Place(script, 1)

    def is_users(self, file: str) -> bool:
        if file not in self._known:
            installed = os.path.normcase(file).startswith(self._libraries) or "-packages" + os.sep in file
            self._known[file] = not installed and os.path.isfile(file)
        return self._known[file]

    def stack(self, frame: FrameType | None) -> tuple[Place, ...]:
        """The user's lines, innermost first. Never empty."""
        found = []
        while frame is not None:
            if self.is_users(file := frame.f_code.co_filename):
                found.append(Place(file, frame.f_lineno))
            frame = frame.f_back
        return tuple(found) or (self._top,)


def _other_installations(script: str) -> list[str]:
    """The folders on the path that hold installed packages, as after `pip install --target`, and not the script."""
    folders = (os.path.join(os.path.abspath(entry), "") for entry in sys.path)
    return [folder for folder in folders if not script.startswith(folder) and glob.glob("*.dist-info", root_dir=folder)]


def drops_result(frame: FrameType) -> bool:
    """Whether the call that `frame` is making is a statement of its own."""
    return _next_operation(frame.f_code, frame.f_lasti) == "POP_TOP"


@functools.lru_cache(maxsize=4096)
def _next_operation(code: CodeType, offset: int) -> str:
    return next((step.opname for step in dis.get_instructions(code) if step.offset > offset), "")


def is_importing(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
