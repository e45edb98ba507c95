"""What a model file may ask for. The manual's page on untrusted files lists the same figures."""

import math
from collections.abc import Sequence

from stretto.errors import ModelError

MOST_FILE_BYTES = 2**31 - 1  # Protocol buffers end here.
MOST_NODES = 500_000
MOST_NESTING = 16
MOST_CALL_DEPTH = 64
MOST_EXPANDED_BYTES = 1 << 29
MOST_FOLDED_ELEMENTS = 1 << 26
FREE_ELEMENTS = 1 << 18  # A constant may always grow to this size.
MOST_SPARSITY = 10_000
MOST_RANK = 32
MOST_ELEMENTS = 1 << 36
MOST_WINDOW = 1 << 20
MOST_FORMULA_LENGTH = 4096


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        found = f"{amount:,}" if amount < 10**18 else "over 10^18"
        raise ModelError(f"{what} is {found}, and Stretto's limit is {limit:,}")


def check_shape(sizes: Sequence[int], tensor: str) -> None:
    """An empty axis counts as 1, since the others still make strides."""
    check(len(sizes), MOST_RANK, f"the rank of {tensor}")
    if min(sizes, default=0) < 0:
        raise ModelError(f"{tensor} has the negative size {min(sizes)}")
    check(math.prod(filter(None, sizes)), MOST_ELEMENTS, f"the number of elements in {tensor}")
