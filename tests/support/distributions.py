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
