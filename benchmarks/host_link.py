"""How fast one rank restores 128k tokens of GLM-5.2's FP8 KV under DCP8, beside a plain copy from pinned memory.

It needs one GPU and no checkpoint. Each figure is the median of five runs, from the call to the end of the last piece.
"""

import json
import random
import time
from collections.abc import Callable
from statistics import median

import torch

from braid.comm.group import Group
from braid.config import PAGE_TOKENS
from braid.ops.table import select_ops
from braid.workers.offload import LOAD_BYTES, WORD, KVCopier, RowLayout, pin

BLOCKS, HOST_BLOCKS = 256, 2048
TOKEN_BYTES = [512, 4, 128] * 79 + [128, 4] * 22  # Every layer's latent, scale and rotary key; indexers' keys.
REPEATS = 5


def main() -> None:
    device = torch.device("cuda")
    pool = [torch.zeros(BLOCKS, PAGE_TOKENS * size // WORD, dtype=torch.int32, device=device) for size in TOKEN_BYTES]
    width = sum(tensor.shape[1] for tensor in pool)
    host = pin((HOST_BLOCKS, width), device, progress=lambda stage: None)
    layout = RowLayout(pool, holders=1, width=width, piece_rows=LOAD_BYTES // (WORD * width), outbox_rows=1)
    copier = KVCopier(layout, host, select_ops(device, torch.bfloat16), Group(), Group())
    rows, scattered = list(range(BLOCKS)), sorted(random.sample(range(HOST_BLOCKS), BLOCKS))
    target = torch.empty_like(host[:BLOCKS], device=device)
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)

    def plain_copy() -> list[torch.cuda.Event]:
        target.copy_(host[:BLOCKS], non_blocking=True)
        return [torch.cuda.current_stream().record_event()]

    def gb_s(start_copy: Callable[[], list[torch.cuda.Event]], gemms: int = 0) -> float:
        seconds = []
        for _ in range(REPEATS):
            torch.cuda.synchronize()
            began = time.perf_counter()
            events = start_copy()
            for _ in range(gemms):
                torch.mm(matrix, matrix)
            for event in events:
                event.synchronize()
            seconds.append(time.perf_counter() - began)
        return round(target.nbytes / median(seconds) / 1e9, 1)

    report = dict(
        gpu=torch.cuda.get_device_name(),
        gigabytes=round(target.nbytes / 1e9, 2),
        plain_gb_s=gb_s(plain_copy),
        neighbouring_gb_s=gb_s(lambda: copier.load(rows, rows)),
        scattered_gb_s=gb_s(lambda: copier.load(scattered, rows)),
        scattered_beside_gemms_gb_s=gb_s(lambda: copier.load(scattered, rows), gemms=40),
    )
    print(json.dumps(report))


if __name__ == "__main__":
    main()
