"""Compare random numbers with a library's."""

import numpy as np
from scipy import stats

UNLIKELY = 1e-4


def assert_distributed_alike(own, other):
    """Each column, and each product of neighbouring ones, which shows how they depend on each other."""
    own, other = (np.reshape(rows, (len(rows), -1)).astype(float) for rows in (own, other))
    own, other = (np.hstack([rows, rows[:, 1:] * rows[:, :-1]]) for rows in (own, other))
    for column in range(own.shape[1]):
        assert stats.ks_2samp(own[:, column], other[:, column], method="asymp").pvalue > UNLIKELY, column


def assert_shares(counts, shares):
    assert stats.chisquare(counts, np.sum(counts) * np.array(shares) / np.sum(shares)).pvalue > UNLIKELY


def assert_images_distributed_alike(own, other):
    """(N, C, H, W) results for one image, by their colours, their spread, their detail and some of their pixels.

    Rounding may move a figure that is often the same by a level, so each is blurred by a little noise.
    """
    rng = np.random.default_rng(0)

    def described(images):
        x = np.asarray(images, float) * (1 if str(images.dtype).endswith("uint8") else 255)
        detail = [np.abs(np.diff(x, axis=axis)).mean((1, 2, 3)) for axis in (2, 3)]
        figures = [x.mean((2, 3)), x.std((1, 2, 3)), *detail, x[:, 0, 1, 1], x[:, -1, -2, 3], x[:, 0, 8, 9]]
        figures = np.column_stack(figures)
        return figures + rng.normal(0, 1, figures.shape)

    assert_distributed_alike(described(own), described(other))
