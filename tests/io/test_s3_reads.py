"""Requests that are copied from the driver's first one are those that it would have sent itself."""

import base64
import re
import zlib

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from gpufeed.io import remote, s3_reads
from gpufeed.io.locations import location
from tests.support.servers import KEY, S3, SECRET, ProxyHandler

NAMES = ["first", "a b+c/é%41?#&=~'.jpg", "x//y", "[1]*;:@,$"]


@pytest.fixture
def heard(monkeypatch):
    """Each request's path as it was sent, and its headers."""
    found, reply = [], ProxyHandler.reply
    monkeypatch.setattr(ProxyHandler, "reply", lambda self: found.append((self.path, self.headers)) or reply(self))
    return found


def is_copy(headers):
    return "amz-sdk-invocation-id" not in headers


def is_signed(path, headers):
    names, signature = re.search("SignedHeaders=(.*), Signature=(.*)", headers["Authorization"]).groups()
    request = AWSRequest("GET", f"http://{headers['Host']}{path}", {name: headers[name] for name in names.split(";")})
    request.context["timestamp"] = headers["X-Amz-Date"]
    auth = S3SigV4Auth(Credentials(KEY, SECRET), "s3", "eu-west-2")
    return signature == auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request)


def test_copies_have_the_drivers_address_and_headers_and_a_valid_signature(s3, heard):
    options = s3.options | {"requester_pays": True, "client_kwargs": {"region_name": "eu-west-2"}}
    for name in NAMES:
        s3.put(name, name.encode() * 3)
    assert remote.read(location(f"{s3.url}/first", options), 1, 2) == b"ir"
    for name in NAMES:
        url = location(f"{s3.url}/{name}", options)
        assert (remote.read(url), remote.read(url, 2, 5)) == (name.encode() * 3, (name.encode() * 3)[2:7])
        remote.request(url, lambda driver, target: driver.cat_file(target))
        (path, whole), (_, part), (drivers_path, drivers) = heard[-3:]
        assert (path, is_copy(whole), is_copy(part), is_copy(drivers)) == (drivers_path, True, True, False)
        assert {name for name in drivers if not name.startswith("amz-sdk")} == {*whole}
        assert is_signed(path, whole) and is_signed(path, part) and whole["x-amz-request-payer"] == "requester"


def test_buckets_with_the_same_keys_stay_apart(s3, tmp_path, moto_port):
    other = S3(tmp_path, moto_port)
    other.stop()  # its bucket is reached through the first server
    for bucket in s3, other:
        bucket.put("a", bucket.url.encode())
    for bucket in [s3, other] * 3:
        assert remote.read(location(f"{bucket.url}/a", s3.options)) == bucket.url.encode()


def test_a_server_that_refuses_copies_is_left_to_the_driver(s3, monkeypatch):
    reply = ProxyHandler.reply
    monkeypatch.setattr(ProxyHandler, "reply", lambda self: (403, {}, b"") if is_copy(self.headers) else reply(self))
    s3.put("a", b"abc")
    assert [remote.read(location(f"{s3.url}/a", s3.options)) for _ in range(5)] == [b"abc"] * 5
    assert len(s3.requests) == 6


def test_bytes_that_fail_their_checksum_are_not_given(s3, monkeypatch):
    checksum = {"x-amz-checksum-crc32": base64.b64encode(zlib.crc32(b"abc").to_bytes(4, "big")).decode()}
    bodies = iter([b"abc", b"abc", b"abd", b"abc"])
    monkeypatch.setattr(ProxyHandler, "reply", lambda self: (200, checksum, next(bodies)))
    assert [remote.read(location(f"{s3.url}/a", s3.options)) for _ in range(3)] == [b"abc"] * 3
    assert len(s3.requests) == 4 and s3_reads._is_intact("AAAAAA==-2", b"of several parts")
