"""Ask a server what is at a URL, and what lies in a folder."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit

from gpufeed.errors import DataError
from gpufeed.io.remote.failures import Denied, Missing
from gpufeed.io.remote.objects import entry_of, read, read_start
from gpufeed.io.remote.replies import described
from gpufeed.io.remote.retries import request
from gpufeed.io.urls import Info, Url

#: A key may have these between its slashes, but no path can lead through them.
_NO_NAMES = ("", ".", "..")
_PAGE_TYPES = ("text/html", "application/xhtml+xml")
_PAGE_TAG = re.compile(rb"<(!doctype html|html|head|body|title|meta|h1|pre|ul|table|a)[\s>]", re.I)
_MOST_PAGES = 100_000


def info(url: Url) -> Info:
    """Whether it is a folder, and a file's size and version. Raises `Missing` if nothing is there."""
    try:
        entry = entry_of(url)
    except Missing as missing:
        if not url.is_web:
            raise
        try:  # not every server redirects to a folder's address
            entry = entry_of(url := _with_slash(url))
        except Missing:
            raise missing from None
    found = described(entry)
    if url.is_web:
        return Info(True) if entry.get("mimetype") in _PAGE_TYPES and _is_page(read_start(url, 2048)) else found
    if url.service in ("s3", "gs") and found.size == 0 and not found.is_folder:
        with contextlib.suppress(Missing, Denied):  # some tools mark a folder with an empty object of its name
            return Info(True) if listing(url) else found
    return found


def _is_page(start: bytes) -> bool:
    """Whether what is served as HTML is HTML. Scripts give that type to whatever they send."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return not text or (text.startswith(b"<") and bool(_PAGE_TAG.search(text)))


def listing(folder: Url) -> dict[str, Info]:
    """What lies directly in a folder, by name. It is a DataError if some key in it can have no such name."""
    if folder.is_web:
        return _linked(folder)
    found: dict[str, Info] = {}
    anew = {"refresh": True} if folder.service == "hf" else {}
    for entry in request(folder, lambda driver, target: driver.ls(target, detail=True, **anew)):
        path, one = entry["name"].rstrip("/"), described(entry)
        is_itself = f"/{folder.path}".endswith("/" + path.lstrip("/"))  # some drivers leave out the host
        name = "" if is_itself else path.rpartition("/")[2]
        if name in _NO_NAMES and one.is_folder and folder.service in ("s3", "gs"):
            _refuse_keys_below(folder, name)
        # What is left out marks a folder, as consoles do with an empty object whose key ends in a slash.
        if name not in _NO_NAMES and (one.is_folder or path == entry["name"]):
            found[name] = _folder_among(folder / name, [found[name], one]) if name in found else one
    return found


def _refuse_keys_below(folder: Url, part: str) -> None:
    start = f"{folder.path}/{part}/"
    for key in request(folder, lambda driver, target: driver.find(target, prefix=f"{part}/")):
        if key.startswith(start) and not key.endswith("/"):
            what = f"has {part!r} as a folder" if part else "has two slashes in a row"
            raise DataError(
                f"{folder.start}{key}: this key {what}, so it has no place among the folders of {folder}. Rename such "
                "keys, or name the files that you want in a list."
            )


def _folder_among(url: Url, namesakes: list[Info]) -> Info:
    """The folder, where an object has its name too. Only an empty one, which is a marker, can be left out."""
    if any(not one.is_folder and one.size != 0 for one in namesakes) and any(one.is_folder for one in namesakes):
        raise DataError(f"{url} is both a file and a folder, and a path can lead to only one of them. Rename one.")
    return max(namesakes, key=lambda one: one.is_folder)


def _with_slash(folder: Url) -> Url:
    return folder.at(f"{folder.path}/")


def _linked(folder: Url) -> dict[str, Info]:
    """What a folder's index pages link to. The driver's own listing takes sorting links for files."""
    page, found, seen = _with_slash(folder), dict[str, Info](), set[Url]()
    try:
        # The server may send us on to another address, from which the page's links then start.
        bases = {f"{folder.protocol}://{page.path}"}
        while page not in seen and len(seen) < _MOST_PAGES:
            seen.add(page)
            links = _Links(read(page).decode("utf-8", "replace"))
            names = _children(links.addresses, bases)
            if not names and links.addresses and len(seen) == 1:
                bases.add(str(entry_of(page).get("url", "")).partition("?")[0])
                names = _children(links.addresses, bases)
            found |= {name.rstrip("/"): Info(name.endswith("/")) for name in sorted(names)}
            page = _next_page(page, links.next) if links.next else page
    except (Missing, Denied) as error:
        raise type(error)(
            f"{error} A folder on the web can be listed only if its server gives an index page."
        ) from None
    return found


def _children(links: Iterable[str], bases: set[str]) -> set[str]:
    """The names of the links that lead to something directly in one of `bases`. Those of folders end in a slash."""
    names = set()
    for base in filter(None, bases):
        start = unquote(base)
        for link in links:
            with contextlib.suppress(ValueError):  # it is no URL
                address = unquote(re.split("[?#]", urljoin(base, link))[0])
                name = address.removeprefix(start)
                if name != address and name.rstrip("/") not in _NO_NAMES and "/" not in name[:-1]:
                    names.add(name)
    return names


def _next_page(page: Url, link: str) -> Url:
    """The page that `link` leads to. It gets the credentials, so it has to be on the same server."""
    address = urljoin(f"{page.protocol}://{page.path}{page.end}", link)
    following = Url.parse(address)
    if following is None or following.server != page.server:
        raise DataError(f"{page}: its index goes on at {urlsplit(address).hostname}. Name the files in a list.")
    slash = "/" if urlsplit(address).path.endswith("/") else ""
    return Url(page.start, following.path + slash, page.login, following.end, page.options)


class _Links(HTMLParser):
    """The addresses that a page links to, and that of the next page if it marks one."""

    def __init__(self, page: str) -> None:
        super().__init__()
        self.addresses: list[str] = []
        self.next: str | None = None
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(attrs)
        if tag in ("a", "link") and (address := (given.get("href") or "").strip()):
            if "next" in (given.get("rel") or "").lower().split():
                self.next = address
            elif tag == "a":
                self.addresses.append(address)
