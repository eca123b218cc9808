"""Launching mirror.cu, which stands in for NCCL on a simulated node."""

from collections.abc import Sequence

from torch import Tensor

from braid.ops.kernels.launch import SMS
from braid.ops.kernels.nvrtc import Program
from braid.ops.link import Content, Link, peer_content

NCCL_SMS = 16
COPY = Program("mirror.cu", 256, 16, ())
CALL = Program("mirror.cu", 512, 200 * 1024, ())  # Its shared memory keeps other kernels off its multiprocessors.


def mirror(link: Link, messages: Sequence[tuple[Tensor, Tensor, Content]], ranks: int, sent: int) -> None:
    """One call that moves `sent` bytes. Each message's output becomes as many copies of its input as it holds.

    The largest message is copied while the call waits, and the others before it.
    """
    *others, largest = (_arguments(*message, ranks) for message in sorted(messages, key=lambda m: m[0].nbytes))
    for arguments in others:
        COPY.launch("copy_message", SMS, None, *arguments)
    COPY.launch("copy_message", 2 * SMS, link.state, *largest)
    CALL.launch("nccl_call", NCCL_SMS, link.state, *largest, *divmod(sent, 1 << 32))


def _arguments(out: Tensor, x: Tensor, content: Content, ranks: int) -> list[Tensor | int]:
    copies = out.nbytes // max(1, x.nbytes)
    return [out, x, *divmod(x.nbytes, 1 << 32), copies, *peer_content(content, x, ranks)]
