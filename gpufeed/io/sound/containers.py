"""What libsndfile does not tell about a file: whether it has been cut short, and how far its seeking is exact."""

from __future__ import annotations

import os
import re
import struct
from typing import IO, NamedTuple

#: An Ogg page's header: its flags, the number of samples up to its end, its stream, and how many segments it has.
_PAGE = struct.Struct("<5xBqI8xB")
_LONGEST_PAGE, _END_OF_STREAM = 65_307, 4
#: After a seek, Vorbis needs the packet before the wanted one, and a packet has up to this many samples.
_LONGEST_PACKET = 8192
#: Some writers count their header as samples.
_HEADER_BYTES = 64
#: The sizes in WAV, AIFF, AU, RF64 and W64.
_SHORTENED = re.compile(r"^ *(?:data|SSND|Data Size|Riff size|riff) +: (\d+) \(should be (\d+)\)", re.MULTILINE)


class _Page(NamedTuple):
    flags: int
    position: int
    stream: int


def is_cut_wav(log: str) -> bool:
    """From libsndfile's log of a WAV file or one like it, which notes where it has shortened the header's claim."""
    if not (found := _SHORTENED.search(log)):
        return False
    claimed, present = int(found[1]), int(found[2])
    # A program that writes to a pipe cannot go back to the header, and leaves a size at the end of an integer's range.
    unknown = 0x7FFF0000 <= claimed <= 0x80000000 or 2**32 - _HEADER_BYTES <= claimed < 2**32 or claimed >= 2**62
    return claimed > present + _HEADER_BYTES and not unknown


def sphere_frames(file: IO[bytes]) -> int:
    """The length in the header of a NIST SPHERE file, which libsndfile ignores, or 0."""
    file.seek(0)
    found = re.search(rb"sample_count -i (\d+)", file.read(1024))
    return int(found[1]) if found else 0


def is_chained_ogg(file: IO[bytes]) -> bool:
    """Whether its last page belongs to a stream that does not begin at its start, as in files that were joined."""
    file.seek(0)
    begun = {_PAGE.unpack(header)[2] for header in re.findall(rb"OggS\0\x02.{21}", file.read(1024), re.DOTALL)}
    return bool(begun) and any(page.stream not in begun for page in _last_pages(file)[:1])


def ogg_tail(file: IO[bytes]) -> int | None:
    """How many of the last samples a seek must not land in, or None if the file lacks its last page.

    libsndfile gives wrong samples after a seek into the last page of a Vorbis stream.
    """
    pages = _last_pages(file)
    if not pages or not pages[0].flags & _END_OF_STREAM:
        return None
    if len(pages) < 2 or pages[0].stream != pages[1].stream or pages[1].position < 0:
        return 2**62
    return pages[0].position - pages[1].position + _LONGEST_PACKET


def _last_pages(file: IO[bytes]) -> list[_Page]:
    """The last whole page, and the one that ends where that starts."""
    file.seek(max(file.seek(0, os.SEEK_END) - 3 * _LONGEST_PAGE, 0))
    data, pages = file.read(), list[_Page]()
    start = next_start = len(data)
    while len(pages) < 2 and (start := data.rfind(b"OggS\0", 0, start)) >= 0:
        if (table := start + _PAGE.size) > len(data):
            continue
        flags, position, stream, segments = _PAGE.unpack_from(data, start)
        end = table + segments + sum(data[table : table + segments])
        if end == next_start or (not pages and end < next_start):  # a tag may follow the last page
            pages.append(_Page(flags, position, stream))
            next_start = start
    return pages
