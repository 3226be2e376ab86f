"""What the names of an array's axes say about it: which counts the samples, and which are rows and columns."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gpufeed.errors import ConfigError

Role = Literal["time", "channel", "y", "x", ""]

#: A name may carry a number or say on which grid it lies, as `lat_2` and `west_east_stag` do.
_NAMES: dict[Role, str] = {
    "time": "t|times?|(valid|init|ocean)_time|time_?(counter|stamp)|date(time)?",
    "channel": (
        "c|channels?|bands?|wavelength|variables?|n?z|[np]?lev(els?)?|layers?|depth[tuvw]?|altitude|sigma|s_rho|s_w|"
        "pressure(_level)?|pfull|phalf|isobaric(inhpa)?|bottom_top"
    ),
    "y": "n?y|grid_yt|([nr]|nav_|grid_)?lat(itude)?|south_north|northing|eta_(rho|u|v|psi)",
    "x": "n?x|grid_xt|([nr]|nav_|grid_)?lon(gitude)?|west_east|easting|xi_(rho|u|v|psi)",
}
_PATTERNS = {role: re.compile(f"({names})(_?[0-9]+|_stag)?", re.I) for role, names in _NAMES.items()}
#: How the CF conventions mark a coordinate, whatever its name.
_CF_AXES: dict[str, Role] = {"T": "time", "Z": "channel", "Y": "y", "X": "x"}
_CF_UNITS: dict[Role, str] = {
    "time": r"\w+ since .*",
    "channel": "h?Pa|(milli|deci|[md])?bars?",
    "y": "degrees?_?(north|N)",
    "x": "degrees?_?(east|E)",
}


class Axis(NamedTuple):
    """One axis of an array. Where the file tells nothing, it has no name and no role."""

    name: str = ""
    role: Role = ""
    #: Its coordinate, if it has one and that has been read.
    values: np.ndarray | None = None


def role_of(name: str, attributes: Mapping[str, Any] | None = None) -> Role:
    """From an axis's name, or else from the `attributes` of its coordinate."""
    for role, pattern in _PATTERNS.items():
        if pattern.fullmatch(name):
            return role
    if attributes is None:
        return ""
    if marked := _CF_AXES.get(text_of(attributes.get("axis", "")).upper()):
        return marked
    if "positive" in attributes:  # up or down
        return "channel"
    units = text_of(attributes.get("units", ""))
    return next((role for role, pattern in _CF_UNITS.items() if re.fullmatch(pattern, units)), "")


def text_of(attribute: Any) -> str:
    """An attribute as a string. h5py gives bytes for most of them."""
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)


def order_of_sample(axes: Sequence[Axis], layout: str | None, place: str) -> tuple[int, ...] | None:
    """Where the channels, if any, the rows and the columns of one sample lie. None if the `axes` do not tell.

    A `layout` must agree on the channels, and keeps the other two axes in their stored order.
    """
    roles, places = _roles(axes), range(len(axes))
    if len(axes) in (2, 3) and roles.count("y") == roles.count("x") == 1:
        sides = [roles.index("y"), roles.index("x")]
    elif len(axes) == 3 and roles.count("channel") == 1 and roles[1] != "channel" and "time" not in roles:
        sides = [at for at in places if roles[at] != "channel"]
    else:
        return None
    channels = [at for at in places if at not in sides]
    if layout and channels not in ([], [layout.index("C") - 1]):
        raise against_layout(axes, layout, place)
    return (*channels, *(sorted(sides) if layout else sides))


def against_layout(axes: Sequence[Axis], layout: str, place: str) -> ConfigError:
    return ConfigError(
        f"{place} names its axes ({', '.join(axis.name or '?' for axis in axes)}), which do not fit the `layout` "
        f"{layout}. Remove `layout`, so that the names are followed.",
        key="fields",
    )


def axis_of_samples(axes: Sequence[Axis], pixels: bool, windowed: bool) -> int:
    """The axis that counts the samples. It is the first, unless the `axes` show that it cannot be."""
    roles = _roles(axes)
    if not roles or not (roles[0] or windowed):
        return 0
    if "time" in roles:
        return roles.index("time")
    if pixels and roles[0] in ("y", "x") and {"y", "x"} <= {*roles}:
        others = [at for at, role in enumerate(roles) if role not in ("y", "x")]
        return min(others, key=lambda at: roles[at] == "channel", default=0)
    return 0


def _roles(axes: Sequence[Axis]) -> list[Role]:
    """`height` means the rows only beside `width`, as it is otherwise a level above the ground."""
    names = [axis.name.lower() for axis in axes]
    for rows, columns in ("height", "width"), ("h", "w"), ("row", "col"), ("row", "column"), ("rows", "columns"):
        if rows in names and columns in names:
            sides: dict[str, Role] = {rows: "y", columns: "x"}
            return [sides.get(name, axis.role) for name, axis in zip(names, axes, strict=True)]
    return [axis.role for axis in axes]
