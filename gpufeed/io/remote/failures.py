"""Turn what a driver raises into one of our errors, or into the verdict that another attempt may succeed."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpufeed.errors import ConfigError, DataError, GpufeedError
from gpufeed.io.urls import Url

#: S3 gives these with the status 400 or 403, though the same request succeeds later.
_PASSING_CODES = re.compile("Timeout|Throttl|SlowDown|LimitExceeded|TooManyRequests|PriorRequestNotComplete")
#: And these with 400, though the credentials are at fault.
_CREDENTIAL_CODES = re.compile("Token|AccessKey")


class Missing(DataError):
    """There is no such object."""


class Denied(DataError):
    """The server refuses the credentials, or their absence."""


class Changed(DataError):
    """The object is no longer the version that was opened."""


class Failure(NamedTuple):
    """Why one attempt has failed."""

    status: int | None
    #: For messages, so without credentials.
    reason: str
    #: The error to raise, unless trying again may help.
    lasting: GpufeedError | None


def judge(url: Url, error: BaseException) -> Failure:
    """What a driver's exception means."""
    status, code = _answer(error)
    reason = f"HTTP status {status}" if status else url.hide(gist(error))
    reason += f", {code}" if code else ""
    passes = bool(_PASSING_CODES.search(code))
    return Failure(status, reason, None if passes else _lasting(url, _root_cause(error), status, code, reason))


def changed(url: Url) -> Changed:
    return Changed(
        f"{url}: it has changed since it was opened. Build the pipeline again. If the address stands for mirrors that "
        "disagree about the file, give that of one mirror, or download the file."
    )


def wrong_options(url: Url, reason: str) -> ConfigError:
    return ConfigError(f"{url}: its driver refuses the URL or the `storage_options` ({reason}). Correct them.")


def gist(error: BaseException) -> str:
    """An exception's message on one line."""
    error = _root_cause(error)
    return " ".join(str(error).split())[:300] or type(error).__name__


def _root_cause(error: BaseException) -> BaseException:
    """The failure itself, as the web's driver calls every failure to learn a file's size a missing file."""
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def _answer(error: BaseException | None) -> tuple[int | None, str]:
    """The HTTP status of the server's refusal if there was one, and S3's name for it."""
    # aiohttp gives a reply that is cut short a cause with the status 400.
    while error is not None and "Payload" not in type(error).__name__:
        reply = getattr(error, "response", None)
        of_boto = reply if isinstance(reply, dict) else {}
        code = str(of_boto.get("Error", {}).get("Code", ""))
        for status in (
            getattr(error, "status", None) or getattr(error, "code", None),
            of_boto.get("ResponseMetadata", {}).get("HTTPStatusCode"),
            getattr(reply, "status_code", None),
            403 if str(error).startswith("Forbidden:") else None,  # gcsfs keeps only the word
        ):
            if isinstance(status, int) and 400 <= status < 600:
                return status, code if code.isalpha() else ""
        error = error.__cause__
    return None, ""


def _lasting(url: Url, error: BaseException, status: int | None, code: str, reason: str) -> GpufeedError | None:
    if status in (404, 410) or (not status and isinstance(error, FileNotFoundError | KeyError)):
        return Missing(f"{url}: it is not there. Restore it, or correct the path that names it.")
    is_credentials = _CREDENTIAL_CODES.search(code) or "Credential" in type(error).__name__
    if status in (401, 403) or isinstance(error, PermissionError) or is_credentials:
        return Denied(f"{url}: access is denied ({reason}). {_advice_on_access(url)}")
    if status in (412, 416):
        return changed(url)
    if status and status < 500 and status not in (408, 429):
        return DataError(f"{url}: the server refuses the request ({reason}). Check the URL and `storage_options`.")
    wrong = isinstance(error, TypeError | ValueError | AttributeError) or "Validation" in type(error).__name__
    return wrong_options(url, reason) if wrong and not isinstance(error, OSError) else None


def _advice_on_access(url: Url) -> str:
    if url.options.are_withheld:
        return (
            "Credentials in `storage_options` go only to the servers that the source's own settings name. If they are "
            f"meant for this one, set `root` to {url.start}{url.host}."
        )
    public = " For a public bucket, set `storage_options: {anon: true}`." if url.service == "s3" else ""
    return f"Check the credentials, and what they may read.{public}"
