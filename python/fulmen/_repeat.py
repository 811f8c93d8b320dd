from torch import Tensor

from ._library import ops


def feeds_repeat(
    feeds: Tensor, feeds_repeat_times: Tensor, output_feeds_size: int | Tensor
) -> Tensor:
    """Repeats each row by its own count, into an output of fixed size, like CANN's FeedsRepeat.

    The output's shape never depends on the counts, so nothing synchronises and no graph breaks.
    Offsets are exact integers, which saturate instead of wrapping. The backward pass sums each
    row's copies in fp32 or wider and rounds once; it takes the four float dtypes and complex ones.

    Args:
        feeds: The rows, in any dtype and with at least one dimension. Autocast never casts them.
        feeds_repeat_times: One count for each row, int32 or int64, in any shape. A negative count
            is 0.
        output_feeds_size: How many rows the output has. It may be 0 or symbolic. It may also be a
            tensor, such as the counts' sum, which the host then reads.

    Returns:
        The repeated rows in order. Those past the end are dropped, and the rest of the output is 0.

    Example:
        >>> fulmen.feeds_repeat(torch.tensor([10, 20, 30]), torch.tensor([1, 2, 0]), 4).tolist()
        [10, 20, 20, 0]
    """
    return ops.feeds_repeat(feeds, feeds_repeat_times, output_feeds_size)
