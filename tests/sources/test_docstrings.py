import inspect
import re

import pytest

import gpufeed
from gpufeed import sources


@pytest.mark.parametrize(
    "public", [*(getattr(sources, name) for name in sources.__all__), gpufeed.Pipeline, gpufeed.load]
)
def test_each_argument_is_documented(public):
    documented = re.findall(r"^    \**(\w+): ", inspect.getdoc(public).partition("\nArgs:")[2], re.MULTILINE)
    assert sorted(documented) == sorted(inspect.signature(public).parameters)
