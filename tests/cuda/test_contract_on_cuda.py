from tests.support.contract import Contract


class TestOnCuda(Contract):
    pass
