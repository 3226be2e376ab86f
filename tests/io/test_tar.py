"""A shard on disk is read in the version that was indexed."""

import os

import pytest

from gpufeed import DataError, Pipeline, sources
from gpufeed.io import tar
from tests.support.remote_data import fields, shard


@pytest.mark.parametrize("has_statx", [True, False])
def test_a_shard_that_is_built_again_with_equal_headers_is_not_mixed_with_the_old_labels(
    tmp_path, monkeypatch, has_statx
):
    if not has_statx:
        monkeypatch.setattr(tar, "stamps_of", lambda *arguments: None)
    (path := tmp_path / "a.tar").write_bytes(shard(1))
    os.utime(path, (1e9, 1e9 + 0.25))
    pipeline = Pipeline(sources.WebDataset(path))
    assert fields(pipeline)[0].max() == pytest.approx(1 / 255)
    path.write_bytes(shard(2))
    with pytest.raises(DataError, match=r"a\.tar/0\.bmp: its shard has changed"):
        fields(pipeline)
    assert fields(sources.WebDataset(path))[0].max() == pytest.approx(2 / 255)
