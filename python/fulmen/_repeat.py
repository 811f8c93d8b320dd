from torch import Tensor

from ._library import ops


def feeds_repeat(
    feeds: Tensor, feeds_repeat_times: Tensor, output_feeds_size: int | Tensor
) -> Tensor:
    """Row i of `feeds`, feeds_repeat_times[i] times, cut or zero-padded to output_feeds_size rows.

    A negative count is 0. The shape never depends on the counts, so no graph breaks. A size that is
    a tensor, such as the counts' sum, is read on the host.
    """
    return ops.feeds_repeat(feeds, feeds_repeat_times, output_feeds_size)
