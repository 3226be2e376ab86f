import os
import uuid
from pathlib import Path

import pytest
import torch

from tests.support.scripted import serve
from tests.support.servers import moto_port, s3, server, web

__all__ = ["moto_port", "s3", "serve", "server", "web"]

# No test may look for credentials at the cloud's metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Nor may gcsfs's experimental class ask Google's own address for the kind of a bucket.
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("PANDAS_COPY_ON_WRITE", "1")  # so that pandas 2 takes the paths of pandas 3
if not torch.cuda.device_count():  # Triton reads this when it is imported
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Each test has a cache folder of its own, which does not exist yet."""
    folder = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    monkeypatch.setenv("GPUFEED_CACHE_DIR", str(folder))
    monkeypatch.delenv("GPUFEED_CACHE_LIMIT", raising=False)
    return folder


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data that GPUFEED_TEST_DATA names."""
    folder = os.environ.get("GPUFEED_TEST_DATA")
    if not folder:
        pytest.skip("GPUFEED_TEST_DATA is not set")
    return Path(folder).resolve()
