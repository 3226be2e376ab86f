import os
from pathlib import Path

import pytest
import torch

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
if not torch.cuda.device_count():  # Triton reads this when it is imported
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data that GPUFEED_TEST_DATA names."""
    folder = os.environ.get("GPUFEED_TEST_DATA")
    if not folder:
        pytest.skip("GPUFEED_TEST_DATA is not set")
    return Path(folder).resolve()
