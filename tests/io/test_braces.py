import pytest

from gpufeed import ConfigError
from gpufeed.io import braces


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("{08..10}", ["08", "09", "10"]),
        ("{a{1..2},b{x,y},c}", ["a1", "a2", "bx", "by", "c"]),
        ("{6..0..3}{a..b}", ["6a", "6b", "3a", "3b", "0a", "0b"]),
        (r"data\{1,2}", [r"data\1", r"data\2"]),
        ("{x}{1,2}", ["{x}1", "{x}2"]),
    ],
)
def test_a_pattern_gives_its_paths_up_to_the_limit(monkeypatch, pattern, paths):
    monkeypatch.setattr(braces, "MOST_PATHS", len(paths))
    assert braces.expand_braces(pattern) == paths
    monkeypatch.setattr(braces, "MOST_PATHS", len(paths) - 1)
    with pytest.raises(ConfigError, match="limit"):
        braces.expand_braces(pattern)


def test_a_lone_brace_is_part_of_a_name():
    assert braces.expand_braces("a{b.tar") == ["a{b.tar"]


@pytest.mark.parametrize(
    "pattern", ["{0..99999999999}", "{a,b}" * 40, "{a,{0..9999}{0..9999}}", f"{{0..{'9' * 5000}}}"]
)
def test_a_huge_pattern_is_refused_before_it_is_written_out(pattern):
    with pytest.raises(ConfigError, match="limit of 1,000,000"):
        braces.expand_braces(pattern)
