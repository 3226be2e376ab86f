import pytest

from tests.support.contract import Contract


class TestOnTheCpu(Contract):
    @pytest.fixture
    def device(self):
        return "cpu"
