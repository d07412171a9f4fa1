"""torch's fused CPU attention, extended to queries that are only the last of the keys' tokens.

Arguments are [B, H or Hkv, L, d].
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_TILE_QUERIES = 320  # under a dense mask, which must stay small and whose hidden keys cost as much as the others


def forward(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    results = [
        _forward(q[:, :, rows], k[:, :, keys], v[:, :, keys], 0.0, **mask, scale=scale)
        for rows, keys, mask in _tiles(q, k, causal)
    ]
    out, lse = map(_joined, zip(*results, strict=True))
    return out, lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    dqs, sums = [], list[Tensor]()
    for rows, keys, mask in _tiles(q, k, causal):
        inputs = grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows], lse[:, :, rows]
        dq, *by_key = _backward(*inputs, 0.0, **mask, scale=scale)
        dqs.append(dq)
        for total, earlier in zip(by_key, sums, strict=False):  # each tile sees more keys than the one before
            total[:, :, : earlier.shape[2]] += earlier
        sums = by_key
    return _joined(dqs), sums[0], sums[1]


def _joined(tiles: Sequence[Tensor]) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat([*tiles], dim=2)


def _tiles(q: Tensor, k: Tensor, causal: bool) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """Queries, the keys that they can see, and the kernel's arguments for masking them."""
    queries, borrowed = q.shape[2], k.shape[2] - q.shape[2]
    if not borrowed:
        yield slice(None), slice(None), {"is_causal": causal}
        return
    count = -(-queries // _TILE_QUERIES)
    for start, stop in pairwise(queries * number // count for number in range(count + 1)):
        # The kernel's own mask would align the first query with the first key.
        later = q.new_full((stop - start, borrowed + stop), -torch.inf).triu_(borrowed + start + 1)
        yield slice(start, stop), slice(borrowed + stop), {"is_causal": False, "attn_mask": later}
