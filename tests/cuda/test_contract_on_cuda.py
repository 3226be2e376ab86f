import pytest

from tests.support.contract import Contract


class TestOnCuda(Contract):
    @pytest.fixture
    def backend(self):
        return "triton"


@pytest.mark.parametrize("way", ["resident", "dali", "partly-cached"], indirect=True)
class TestTheTorchBackendOnCuda(Contract):
    @pytest.fixture
    def backend(self):
        return "torch"
