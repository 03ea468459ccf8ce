"""Find the groups of rows that share values, in views that slide along their parent."""

import numpy as np

from hpcload.store.schema import Indices


def connected(starts: Indices, reach: int) -> Indices:
    """Label rows so that those whose `starts` are at most `reach` apart have one label."""
    distinct, places = np.unique(starts, return_inverse=True)
    begins_group = np.diff(distinct, prepend=distinct[:1]) > reach
    labels: Indices = begins_group.cumsum()[places]
    return labels
