"""The label in a shard's member: a number, a name, or a key of a JSON object."""

from __future__ import annotations

import json
import re
import reprlib
from dataclasses import dataclass, field
from typing import IO, Any

from gpufeed.errors import DataError, suggest
from gpufeed.io.tar import Member
from gpufeed.io.text import decode_text

_LONGEST_LABEL, _LONGEST_JSON = 1024, 1 << 20
_USUAL_KEYS = ("label", "cls", "class", "class_id", "class_name", "category", "category_id", "target")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def label_bytes(file: IO[bytes], member: Member) -> bytes:
    """Of a member that is too large, only enough for a message."""
    file.seek(member.offset)
    return file.read(member.size if member.size <= _LONGEST_JSON else 40)


@dataclass
class LabelReader:
    #: A path of keys with dots between them. Without one, the first JSON object decides.
    key: str | None
    encoding: str | None
    notes: list[str] = field(default_factory=list)

    def text(self, data: bytes, member: Member, shard: str) -> str:
        """`data` is from `label_bytes`."""
        place = f"{shard}: {member.name}"
        text = decode_text(data, place, self.encoding).strip() if len(data) == member.size else ""
        if self.key or member.name.lower().endswith(".json") or re.match(r'\{\s*"|\[\s*["\d-]', text):
            text = text and self._in_json(text, place)
        if not text or len(text) > _LONGEST_LABEL or not text.isprintable():
            raise DataError(f"{place} holds {data[:40]!r}, which is no label. Write one number or name there.")
        return text

    def _in_json(self, text: str, place: str) -> str:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{place} is not valid JSON ({error}). Correct it, or give another `label`.") from None
        if isinstance(value, dict) and self.key is None:
            self.key = self._usual_key(value, place)
        for part in [self.key] if isinstance(value, dict) and self.key in value else self._path():
            if not isinstance(value, dict) or part not in value:
                hint = suggest(part, value if isinstance(value, dict) else ())
                raise DataError(f"{place} has no key {part!r}. Add it, or correct `label_key`. {hint}", key="label_key")
            value = value[part]
        if not isinstance(value, str | int | float):
            raise DataError(
                f"{place}: {reprlib.repr(value)} is not one number or name. Set `label_key` to a key that holds one, "
                "or list the images and their labels in a table, for `image_table`."
            )
        return str(int(value) if isinstance(value, bool) else value).strip()

    def _path(self) -> list[str]:
        return self.key.split(".") if self.key else []

    def _usual_key(self, value: dict[str, Any], place: str) -> str:
        by_lower = {key.lower(): key for key in value}
        found = [by_lower[usual] for usual in _USUAL_KEYS if usual in by_lower] or [*value][: len(value) == 1]
        if not found:
            raise DataError(f"{place} has the keys {[*value][:20]}. Set `label_key` to the one that holds the label.")
        self.notes.append(f"The labels are under the key {found[0]!r} (`label_key`).")
        return found[0]


def as_numbers(texts: list[str]) -> list[Any]:
    """The texts as they are, unless all are numbers."""
    if not all(map(_NUMBER.fullmatch, texts)):
        return texts
    return [int(text) if text.lstrip("+-").isdigit() else float(text) for text in texts]
