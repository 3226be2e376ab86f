"""Get fsspec's driver for a URL, with the settings that a loader needs and with credentials that are current.

When S3 or Google refuses a request, and the variables or files that hold credentials have changed, they are read again.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Mapping
from typing import Any

from gpufeed.errors import ConfigError, suggest
from gpufeed.io.credentials import with_redirect_guard
from gpufeed.io.remote.failures import gist, wrong_options
from gpufeed.io.urls import Url

#: Requests that are under way at once. aiohttp opens at most 100 connections.
REQUESTS = 96
#: How long a server may stay silent.
TIMEOUT_S = 20.0

#: By `Url.service`, which is also the name of gpufeed's extra.
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "http": "aiohttp", "hf": "huggingface_hub"}

#: The Hugging Face Hub's driver, by process and options.
_hubs: dict[tuple[int, str], Any] = {}
#: For each driver that reads its credentials only once: what their sources were like when it was made.
_credentials_seen: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def connect(url: Url) -> tuple[Any, str]:
    """The driver, of which fsspec keeps one for each set of options and each process, and its name for `url`."""
    import fsspec

    try:
        if url.is_chain:
            return fsspec.core.url_to_fs(url.address, **with_redirect_guard(url, url.options))
        options = _merged(_merged(_defaults(url.service), fsspec.config.conf.get(url.protocol, {})), url.options)
        options = dict(with_redirect_guard(url, options))
        driver, _ = fsspec.core.url_to_fs(f"{url.start}{url.login}{url.host}", **options)  # a key may hold `::`
    except ImportError as error:
        package = _PACKAGES.get(url.service)
        fix = f'Run `pip install {package}`, or in gpufeed\'s folder `pip install ".[{url.service}]"`.'
        raise ConfigError(f"{url}: the driver for {url.start} is not installed. {fix if package else error}") from None
    except (TypeError, ValueError) as error:
        known = fsspec.available_protocols()
        if url.protocol not in known:
            raise ConfigError(
                f"{url}: fsspec has no protocol {url.protocol!r}. {suggest(url.protocol, known)}"
            ) from None
        raise wrong_options(url, url.hide(gist(error))) from None
    if url.service == "s3":
        driver.retries = 1  # its own attempts, each with botocore's, would multiply ours
    if url.service in ("s3", "gs") and driver not in _credentials_seen:
        _credentials_seen[driver] = _credential_sources(url)
    if url.service == "hf":  # it has an instance for each thread, each of which would list every folder anew
        driver = _hubs.setdefault((os.getpid(), fsspec.utils.tokenize(options)), driver)
    return driver, url.address if url.is_web else url.start + url.path


def renew_credentials(url: Url, refused: Any) -> bool:
    """Replace the driver that was `refused` if its credentials have been rotated. Says whether there is a new one."""
    if url.service not in ("s3", "gs"):
        return False
    now = _credential_sources(url)
    if _credentials_seen.get(refused, now) != now:
        _credentials_seen.pop(refused, None)
        type(refused).clear_instance_cache()
    return connect(url)[0] is not refused  # another thread may have replaced it


def _credential_sources(url: Url) -> object:
    """A value that changes with the variables and the files in which a bucket's driver looks for credentials."""
    variables = {name: text for name, text in os.environ.items() if name.startswith(("AWS_", "GOOGLE_"))}
    paths = (
        variables.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        variables.get("AWS_CONFIG_FILE", "~/.aws/config"),
        variables.get("GOOGLE_APPLICATION_CREDENTIALS", "~/.config/gcloud/application_default_credentials.json"),
        url.options.get("token"),  # gcsfs takes the path of a key
    )
    contents = []
    for path in paths:
        with contextlib.suppress(OSError, TypeError, ValueError), open(os.path.expanduser(path), "rb") as file:  # type: ignore[arg-type]
            contents.append(file.read())
    return hash((*sorted(variables.items()), *contents))


def _defaults(service: str) -> dict[str, Any]:
    """Our settings for a driver. As they come, drivers keep listings for ever and wait for minutes."""
    if service == "http":
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=TIMEOUT_S, sock_read=TIMEOUT_S)
        return {"encoded": True, "client_kwargs": {"timeout": timeout, "trust_env": _has_web_settings()}}
    if service == "s3":
        config = {"max_pool_connections": REQUESTS, "read_timeout": TIMEOUT_S, "retries": {"total_max_attempts": 1}}
        return {"use_listings_cache": False, "config_kwargs": config}
    return {"use_listings_cache": False, "requests_timeout": 15 * TIMEOUT_S} if service == "gs" else {}


@functools.cache
def _has_web_settings() -> bool:
    """Whether there is a proxy or a `.netrc`. Looking before each request costs aiohttp as much as the request."""
    from urllib.request import getproxies

    logins = os.environ.get("NETRC"), *(os.path.expanduser(name) for name in ("~/.netrc", "~/_netrc"))
    return bool(getproxies().keys() - {"no"}) or any(path and os.path.exists(path) for path in logins)


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    nested = {key: {**base[key], **over[key]} for key in over if type(base.get(key)) is type(over[key]) is dict}
    return {**base, **over, **nested}
