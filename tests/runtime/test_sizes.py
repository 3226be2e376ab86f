import pytest

from gpufeed import DataError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from tests.support.opened import write_image

SMALL = T.Resize((4, 4))


@pytest.mark.parametrize(
    "steps",
    [
        [T.Pad(60_000), SMALL],
        [T.Pad(5000), T.Pad(5000), T.CenterCrop(4)],
        [T.RandomCrop(4, padding=60_000)],
        [T.RandomApply([T.Pad(60_000), SMALL], p=1), SMALL],
        [T.RandomChoice([T.RandomApply([T.RandomCrop(4, padding=60_000)], p=1)]), SMALL],
        [SMALL, T.MixUp(), T.Pad(60_000), SMALL],
    ],
    ids=lambda steps: " ".join(step.tag for step in steps),
)
def test_the_limit_holds_after_every_primitive(tmp_path, steps):
    for name in "ab":
        write_image(tmp_path / name / "0.png")
    loader = DataLoader(Pipeline(sources.ImageFolder(tmp_path), steps), 2, engine="torch")
    str(loader.explain())
    with pytest.raises(DataError, match=r"would grow to .* above the limit of 250,000,000"):
        next(iter(loader))


def test_inside_a_random_step_only_the_sample_at_fault_is_skipped(tmp_path):
    for number in range(12):
        write_image(tmp_path / f"{number:02}.png", *((1, 60_000) if number % 4 == 3 else (8, 8)))
    steps = [T.RandomApply([T.Resize(100), SMALL]), SMALL]
    pipeline = Pipeline(sources.ImageFolder(tmp_path), steps, output={"fields": ["image", "index"]})
    with pytest.warns(UserWarning, match="would grow"):
        kept = next(iter(DataLoader(pipeline, 12, seed=1, engine="torch", on_error="skip")))[1].tolist()
    assert set() < set(range(12)) - set(kept) <= {3, 7, 11}


def test_a_step_that_only_huge_images_would_outgrow_is_not_refused(tmp_path):
    write_image(tmp_path / "0.png")
    steps = [T.RandomApply([T.Pad(5000), SMALL], p=0), *[T.RandomRotation((45, 45), expand=True)] * 3, SMALL]
    loader = DataLoader(Pipeline(sources.ImageFolder(tmp_path), steps, output={"dtype": "uint8"}), engine="torch")
    assert next(iter(loader))[0].shape == (1, 3, 4, 4)
