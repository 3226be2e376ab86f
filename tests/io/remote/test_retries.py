"""Refusals that pass are tried again, and credentials that have been rotated are used."""

import pytest

from gpufeed.io import locations, remote
from gpufeed.io.locations import location
from gpufeed.io.one_file import read_file


def refusal(code, status=400):
    return (
        status,
        {"Content-Type": "application/xml"},
        f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode(),
    )


def test_what_botocore_would_try_again_is_tried_again(serve):
    replies = [refusal("RequestTimeout"), refusal("Throttling"), refusal("RequestThrottled", 403)]
    server = serve({"/bucket/a": b"abc"}, lambda request: replies and replies.pop())
    assert read_file(location("s3://bucket/a", {"endpoint_url": server.url})) == b"abc"


@pytest.mark.parametrize(
    ("place", "answer", "ask"),
    [
        ("file", refusal("ExpiredToken"), lambda url: locations.local_copy(url).read_bytes()),
        ("variables", refusal("InvalidAccessKeyId", 403), read_file),
    ],
)
def test_rotated_credentials_are_read_again(serve, tmp_path, monkeypatch, place, answer, ask):
    server = serve({"/bucket/a": b"abc"})
    url = location("s3://bucket/a", {"endpoint_url": server.url})
    if place == "file":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    for token in "first", "second":
        if place == "file":
            keys = f"aws_access_key_id=dummy\naws_secret_access_key=dummy\naws_session_token={token}"
            (tmp_path / "credentials").write_text(f"[default]\n{keys}\n")
        else:
            monkeypatch.setenv("AWS_SESSION_TOKEN", token)
        server.script = lambda request, token=token: request.headers["X-Amz-Security-Token"] != token and answer
        assert ask(url) == b"abc"


def test_credentials_that_stay_expired_are_named_at_once(serve):
    server = serve(script=lambda request: refusal("ExpiredToken"))
    with pytest.raises(remote.Denied, match=r"access is denied \(HTTP status 400, ExpiredToken\). Check the cred"):
        read_file(location("s3://bucket/a", {"endpoint_url": server.url}))
    assert len(server.requests) == 1


def test_googles_denial_is_no_outage(serve):
    pytest.importorskip("gcsfs")
    server = serve(script=lambda request: (403, {}, b'{"error": {"message": "no"}}'))
    with pytest.raises(remote.Denied, match="HTTP status 403"):
        read_file(location("gs://bucket/a", {"token": "anon", "endpoint_url": server.url}))
    assert len(server.requests) == 1


def test_a_timeout_in_answer_to_head_is_tried_again_though_it_has_no_name(serve):
    for count in 1, 2, 3:
        replies = [refusal("RequestTimeout")] * count
        server = serve({"/bucket/a": b"abc"}, lambda request, replies=replies: replies and replies.pop())
        assert remote.info(location("s3://bucket/a", {"endpoint_url": server.url})).size == 3
