"""The order of training data, as pure functions of an index. No state is stored, so resuming needs no replay.

Python integers keep the arithmetic exact at any index, and are faster than NumPy calls for the few rows of a batch.
"""

from collections.abc import Sequence
from fractions import Fraction
from math import gcd, isqrt, lcm

_UINT64_MASK = 2**64 - 1
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def splitmix64(key: int, value: int) -> int:
    """Return the output at index `value` of the SplitMix64 generator seeded with `key`."""
    x = (key + (value + 1) * _GOLDEN_GAMMA) & _UINT64_MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _UINT64_MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _UINT64_MASK
    return x ^ (x >> 31)


def permute_index(index: int, size: int, key: int) -> int:
    """Map `index` through a pseudorandom permutation of range(size), selected by `key`.

    A Feistel network permutes the smallest square of at least `size` elements. Cycle walking reapplies it until the
    result is below `size`.
    """
    side = max(isqrt(size - 1) + 1, 4)  # a smaller square mixes badly
    while True:
        left, right = divmod(index, side)
        for round_index in range(6):
            left, right = right, (left + splitmix64(key, round_index * side + right)) % side
        index = left * side + right
        if index < size:
            return index


def shuffle_in_epoch(index: int, stride: int, period: int, key: int) -> int:
    """Permute `index` within its epoch. Item n starts at n * stride; an epoch is the items starting in one `period`."""
    epoch = index * stride // period
    epoch_start = -(-epoch * period // stride)
    epoch_end = -(-(epoch + 1) * period // stride)
    return epoch_start + permute_index(index - epoch_start, epoch_end - epoch_start, splitmix64(key, epoch))


def get_integer_weights(weights: Sequence[float]) -> list[int]:
    """Return the smallest integers in the ratio of the decimal `weights`, so that 0.1 : 0.3 gives 1 : 3."""
    fractions = [Fraction(str(weight)) for weight in weights]
    common_denominator = lcm(*(fraction.denominator for fraction in fractions))
    common_divisor = gcd(*(fraction.numerator for fraction in fractions))
    scale = Fraction(common_denominator, common_divisor)
    return [int(fraction * scale) for fraction in fractions]


def locate_in_mixture(index: int, weights: Sequence[int]) -> tuple[int, int]:
    """Return the source of item `index` of a mixture, and the item's index within that source.

    The sources are bisected recursively. Of the first n items, the left half gets its weighted fraction of n, rounded,
    so a source's item count deviates from its exact fraction by at most 0.5 per level of bisection.
    """
    low = 0
    high = len(weights)
    while high - low > 1:
        middle = (low + high) // 2
        left_weight = sum(weights[low:middle])
        total_weight = sum(weights[low:high])
        left_count_before = (2 * index * left_weight + total_weight) // (2 * total_weight)
        left_count_after = (2 * (index + 1) * left_weight + total_weight) // (2 * total_weight)
        if left_count_after > left_count_before:
            high = middle
            index = left_count_before
        else:
            low = middle
            index -= left_count_before
    return low, index
