"""Objects on servers, through fsspec's drivers.

`objects` and `listings` are what the rest of gpufeed calls. They send each request through `retries`, which gets the
driver from `drivers` and has `failures` judge what goes wrong. `transfers` and `web` make a single attempt.
"""

from gpufeed.errors import Unreachable
from gpufeed.io.remote.drivers import REQUESTS
from gpufeed.io.remote.failures import Changed, Denied, Missing
from gpufeed.io.remote.listings import info, listing
from gpufeed.io.remote.objects import current_version, download, fetch, read, read_start
from gpufeed.io.urls import Info

__all__ = [
    "REQUESTS",
    "Changed",
    "Denied",
    "Info",
    "Missing",
    "Unreachable",
    "current_version",
    "download",
    "fetch",
    "info",
    "listing",
    "read",
    "read_start",
]
