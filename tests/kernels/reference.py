"""The plain computations in float64, with full logits and dense masks, and inputs to compare on."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from foveal.batch import Keys, Segments
from foveal.kernels.attention import packed_attention
from foveal.kernels.cross_entropy import linear_cross_entropy

TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def assert_near(actual, expected, dtype):
    assert actual.shape == expected.shape
    error = (actual.double() - expected).norm()
    assert error <= TOLERANCE[dtype] * expected.norm(), f"error {error} against a norm of {expected.norm()}"


def run_python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def loss_inputs(tokens, vocab, dtype=torch.float32, device="cpu", width=16):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(tokens, width, generator=generator).to(device, dtype).requires_grad_()
    weight = (torch.randn(vocab, width, generator=generator) / width**0.5).to(device, dtype).requires_grad_()
    targets = torch.randint(vocab, (tokens,), generator=generator).to(device)
    return hidden, weight, targets, torch.rand(tokens, generator=generator).to(device)


def plain_loss(hidden, weight, targets, token_weights, z_coefficient=0.0, upstream=1.0):
    """total, ce, z, and the gradients of hidden and weight."""
    hidden, weight = (x.detach().double().requires_grad_() for x in (hidden, weight))
    logits = hidden @ weight.T
    ce = (token_weights * F.cross_entropy(logits, targets, reduction="none")).sum()
    z = (token_weights * logits.logsumexp(1) ** 2).sum()
    total = ce + z_coefficient * z
    return total, ce, z, *torch.autograd.grad(upstream * total, (hidden, weight))


def check_loss(hidden, weight, targets, token_weights, z_coefficient=0.01, upstream=-0.3):
    losses = linear_cross_entropy(hidden, weight, targets, token_weights, z_coefficient=z_coefficient)
    grads = torch.autograd.grad(upstream * losses.total, (hidden, weight))
    expected = plain_loss(hidden, weight, targets, token_weights, z_coefficient, upstream)
    for actual, wanted in zip((*losses, *grads), expected, strict=True):
        assert_near(actual, wanted, hidden.dtype)


def attention_inputs(tokens, dtype=torch.float32, device="cpu", heads=(4, 2, 2), head_size=8):
    """q, k and v as slices of one projection, so none is contiguous."""
    fused = torch.randn(tokens, sum(heads), head_size, generator=torch.Generator().manual_seed(0))
    return [x.requires_grad_() for x in fused.to(device, dtype).split(heads, dim=1)]


def plain_attention(q, k, v, lengths, causal, window=None, scale=None):
    owner = torch.repeat_interleave(torch.tensor(lengths)).to(q.device)
    position = torch.arange(len(q), device=q.device)
    visible = owner[:, None] == owner
    if causal:
        visible &= position <= position[:, None]
    if window:
        visible &= position > position[:, None] - window
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


def check_attention(q, k, v, lengths, attend=packed_attention, **options):
    out = attend(q, k, v, Segments.from_lengths(lengths).to(q.device), **options)
    assert out.dtype == q.dtype and out.is_contiguous()
    exact = [x.detach().double().requires_grad_() for x in (q, k, v)]
    expected = plain_attention(*exact, lengths, **options)
    assert_near(out, expected, q.dtype)
    # Transposed, because gradients often arrive with odd strides.
    grad = torch.randn(q.shape[::-1], generator=torch.Generator().manual_seed(1)).to(q).permute(2, 1, 0)
    grads = torch.autograd.grad(out, (q, k, v), grad)
    for actual, wanted in zip(grads, torch.autograd.grad(expected, exact, grad.double()), strict=True):
        assert_near(actual, wanted, q.dtype)


def check_shared_attention(dtype, device, window):
    """Borrowed tokens nest, and one segment is empty."""
    own = [range(12), range(12, 16), range(16, 20), range(0), range(20, 21), range(21, 40), range(40, 43)]
    borrowed = [[], [0, 1, 2], [0, 1, 2], [], [0, 1, 2, 12, 13], list(range(12)), []]
    check_borrowing(attention_inputs(43, dtype, device), own, borrowed, window)


def check_borrowing(inputs, own, borrowed, window=None):
    """Against dense attention over whole copies."""
    dtype, device = inputs[0].dtype, inputs[0].device
    lengths = [len(a) + len(b) for a, b in zip(borrowed, own, strict=True)]
    rows = torch.tensor([row for a, b in zip(borrowed, own, strict=True) for row in (*a, *b)])
    is_own = torch.tensor([row in b for a, b in zip(borrowed, own, strict=True) for row in (*a, *b)])
    segments = Segments.from_lengths(map(len, own))._replace(keys=Keys(*Segments.from_lengths(lengths)[:2], rows))
    exact = [x.detach().double().requires_grad_() for x in inputs]
    out = packed_attention(*inputs, segments.to(device), causal=True, window=window)
    expected = plain_attention(*(x[rows] for x in exact), lengths, True, window)[is_own]
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    ours, plain = torch.autograd.grad(out, inputs, grad), torch.autograd.grad(expected, exact, grad.double())
    for actual, wanted in zip((out, *ours), (expected, *plain), strict=True):
        assert_near(actual, wanted, dtype)
