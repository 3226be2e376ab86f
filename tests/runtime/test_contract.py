import pytest

from tests.support.contract import Contract
from tests.support.pixels import needs_the_interpreter


class TestOnTheCpu(Contract):
    @pytest.fixture
    def device(self):
        return "cpu"

    @pytest.fixture
    def backend(self):
        return "native"


@pytest.mark.parametrize("way", ["resident", "dali", "partly-cached"], indirect=True)
class TestTheTorchBackend(TestOnTheCpu):
    @pytest.fixture
    def backend(self):
        return "torch"


@needs_the_interpreter
@pytest.mark.parametrize("way", ["partly-cached"], indirect=True)
class TestTritonInItsInterpreter(TestOnTheCpu):
    @pytest.fixture
    def backend(self):
        return "triton"
