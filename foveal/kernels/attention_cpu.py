"""torch's fused CPU attention, extended to queries that are only the last of the keys' tokens.

Arguments are [B, H or Hkv, L, d].
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_TILE_QUERIES = 320  # under a dense mask, which must stay small and whose hidden keys cost as much as the others


def forward(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    if q.shape[2] == k.shape[2]:
        return _forward(q, k, v, 0.0, causal, scale=scale)
    results = [
        _forward(q[:, :, rows], k[:, :, keys], v[:, :, keys], attn_mask=mask, scale=scale)
        for rows, keys, mask in _tiles(q, k)
    ]
    out, lse = map(_joined, zip(*results, strict=True))
    return out, lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    if q.shape[2] == k.shape[2]:
        return _backward(grad, q, k, v, out, lse, 0.0, causal, scale=scale)
    dqs, sums = [], list[Tensor]()
    for rows, keys, mask in _tiles(q, k):
        inputs = grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows], lse[:, :, rows]
        dq, *by_key = _backward(*inputs, 0.0, False, attn_mask=mask, scale=scale)
        dqs.append(dq)
        for total, earlier in zip(by_key, sums, strict=False):  # each tile sees more keys than the one before
            total[:, :, : earlier.shape[2]] += earlier
        sums = by_key
    return _joined(dqs), sums[0], sums[1]


def _joined(tiles: Sequence[Tensor]) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat([*tiles], dim=2)


def _tiles(q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Queries, the keys that they can see, and a causal mask: the kernel's own would align the first of each."""
    queries, borrowed = q.shape[2], k.shape[2] - q.shape[2]
    count = -(-queries // _TILE_QUERIES)
    for start, stop in pairwise(queries * number // count for number in range(count + 1)):
        mask = q.new_full((stop - start, borrowed + stop), -torch.inf).triu_(borrowed + start + 1)
        yield slice(start, stop), slice(borrowed + stop), mask
