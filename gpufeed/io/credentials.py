"""Keep a source's `storage_options` with the servers that they were given for.

Those are the servers that the source's own settings name. One that a table's cell or a redirect names gets only the
options that are known to be no credentials.

A local table needs no `root` if all its URLs are on one server.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpufeed.errors import ConfigError
from gpufeed.io.urls import SecretOptions, Url

_OPEN_HEADERS = ("user-agent", "accept", "accept-language", "referer")
#: aiohttp's options that say how to connect. A proxy's credentials go only to the proxy.
_OPEN_OPTIONS = ("timeout", "ssl", "verify_ssl", "trust_env", "proxy", "proxy_auth", "proxy_headers", "max_redirects")


def given_for(options: Mapping[str, Any] | None, settings: Iterable[Any]) -> SecretOptions | None:
    """The options, marked as meant for the servers of the URLs among a source's `settings`."""
    if options is None:
        return None
    marked = SecretOptions(options)
    marked.servers = frozenset(url.server for url in _urls_in(list(settings)))
    return marked


def _urls_in(setting: Any) -> Iterator[Url]:
    if isinstance(setting, Url):
        yield setting
    elif isinstance(setting, list | tuple):
        for item in setting:
            yield from _urls_in(item)


def for_names(options: Mapping[str, Any] | None, names: Iterable[str]) -> SecretOptions:
    """The options for a list of files. If the source's settings name no server, its files must all lie on one."""
    marked = options if isinstance(options, SecretOptions) else SecretOptions(options or {})
    if marked.servers or _open_part(marked) == marked:
        return marked
    urls: dict[str, Url] = {}
    for url in filter(None, map(Url.parse, names)):
        if urls and url.server not in urls:
            first = next(iter(urls.values()))
            raise ConfigError(
                f"The files lie on several servers, such as {first.host} and {url.host}, and it is not clear which of "
                f"them `storage_options` are for. Set `root` to that one, as in {first.start}{first.host}.",
                key="storage_options",
            )
        urls[url.server] = url
    return given_for(marked, urls.values()) or marked


def for_url(options: SecretOptions, url: Url) -> SecretOptions:
    """What the server of `url` may get of `options`."""
    if any(_is_same_or_secured(server, url.server) for server in options.servers):
        return options
    allowed = SecretOptions(_open_part(options) if url.service == "http" else {})
    allowed.are_withheld = allowed != options
    return allowed


def _is_same_or_secured(given: str, asked: str) -> bool:
    """A site that moves from http to https stays the same server, but not one that moves the other way."""
    return asked in (given, given.replace("http://", "https://") if given.count(":") == 1 else given)


def _open_part(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for the web that are no credentials."""
    kept = {name: value for name, value in options.items() if name in _OPEN_OPTIONS}
    if isinstance(headers := options.get("headers"), Mapping):
        kept["headers"] = {name: value for name, value in headers.items() if name.lower() in _OPEN_HEADERS}
    if isinstance(session := options.get("client_kwargs"), Mapping):
        kept["client_kwargs"] = _open_part(session)
    return kept


def with_redirect_guard(url: Url, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """A driver's options, which for the web keep its credentials from following a redirect to another server."""
    if url.is_chain:  # each link's options stand under the name of its protocol
        inner = Url.parse(url.address.rpartition("::")[2])
        if inner is None or inner.protocol not in options:
            return options
        return {**options, inner.protocol: with_redirect_guard(inner, options[inner.protocol])}
    if url.service != "http":
        return options
    session = options.get("client_kwargs") or {}
    names = {name.lower() for given in (options, session) for name in dict(given.get("headers") or {})}
    # aiohttp drops these two itself, and may then add the other server's own, from `.netrc` or its cookies.
    names -= {"authorization", "cookie", "accept-encoding", "range", *_OPEN_HEADERS}
    # But it adds a session's again after each redirect.
    names |= {header for header, option in (("authorization", "auth"), ("cookie", "cookies")) if session.get(option)}
    if not names:
        return options
    users_own = options.get("middlewares") or session.get("middlewares") or ()
    return {**options, "middlewares": (*users_own, _RedirectGuard(url.server, tuple(sorted(names))))}


@dataclass(frozen=True)
class _RedirectGuard:
    """aiohttp calls it before each request, also after a redirect. Only `server` gets the `headers`."""

    server: str
    headers: tuple[str, ...]

    async def __call__(self, request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
        asked = Url.parse(str(request.url))
        if asked is None or not _is_same_or_secured(self.server, asked.server):
            for name in self.headers:
                request.headers.popall(name, None)
        return await send(request)
