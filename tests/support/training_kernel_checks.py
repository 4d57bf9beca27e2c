"""The trainer's Triton kernels against float64: on a GPU, or on the CPU in a process that has TRITON_INTERPRET=1."""

import torch
import torch.nn.functional as F

from realsys.models.cuda import experts, training_ops
from support.simulated_cuda.kernels import grouped_product_reference, weight_gradient_reference

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def check_softmax(device, vocabulary=5003):
    logits = 20 + 3 * torch.randn(5, vocabulary, generator=torch.Generator().manual_seed(0))
    targets = torch.tensor([int(logits[0].argmax()), vocabulary - 1, 0, 7, 7])
    logits[2, 0] = -400  # shifted by this target's logit, the powers would overflow
    logits[3, 7] = 45  # nearly all the mass: 1 - p must not be lost to rounding
    logits[4, 9] = torch.nan  # the step must see it, and skip its update
    logprobs = (logits.double() / 0.7).log_softmax(1)
    expected = torch.stack([logprobs[range(5), targets], -(logprobs.exp() * logprobs).sum(1)], 1)
    gradient = logprobs.exp() - F.one_hot(targets, vocabulary)
    for dtype, tolerance in TOLERANCE.items():
        out, stats = torch.empty(logits.shape, dtype=dtype, device=device), torch.empty(5, 3, device=device)
        training_ops.softmax_gradient(logits.to(device), targets.to(device), 0.7, out, stats)
        out, stats = out.cpu().double(), stats.cpu().double()
        torch.testing.assert_close(stats[:, :2], expected, atol=2e-5, rtol=1e-5, equal_nan=True)
        errors = (out / stats[:, 2:] - gradient).norm(dim=1) / gradient.norm(dim=1)
        assert (errors[:4] < 10 * tolerance).all() and errors[4].isnan(), errors


def check_swiglu(device):
    for dtype, tolerance in TOLERANCE.items():
        values = (3 * torch.randn(3, 7, 176, generator=torch.Generator().manual_seed(0))).to(dtype)
        values[0, 0, :2] = torch.tensor([-80, 200])
        gates, ups = (x.double().requires_grad_() for x in values[:2])
        product = F.silu(gates) * ups
        expected = [product, *torch.autograd.grad(product, (gates, ups), values[2].double()), product]
        gates, ups, grad = (x.to(device, copy=True) for x in values)
        training_ops.swiglu(gates, ups, out := torch.empty_like(ups))
        training_ops.swiglu_backward(gates, ups, grad)
        for found, exact in zip([out, gates, ups, grad], expected, strict=True):
            torch.testing.assert_close(found.cpu().double(), exact, atol=tolerance, rtol=2 * tolerance)


def check_grouped_products(device, backend=experts):
    """Idle experts first, last and between, sizes that fill no tile, both layouts of the weights, few rows and many."""
    generator = torch.Generator().manual_seed(0)
    for dtype, counts, outputs, inputs, transposed in (
        (torch.float32, [0, 1, 2, 3, 0, 21, 0], 132, 96, False),
        (torch.bfloat16, [0, 1, 2, 3, 0, 21, 0], 132, 96, False),
        (torch.bfloat16, [70, 0, 130], 20, 70, True),
        (torch.float32, [5], 3, 1, False),
    ):
        shapes = (sum(counts), inputs), (sum(counts), outputs), (len(counts), outputs, inputs)
        rows, grad, weight = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
        weight = weight.mT.contiguous().mT if transposed else weight
        ends, total = torch.tensor(counts).cumsum(0).int(), torch.ones_like(weight, dtype=torch.float32, device=device)
        out = backend.product(rows.to(device), weight.to(device), ends.to(device))
        backend.add_weight_gradient(total, grad.to(device), rows.to(device), ends.to(device))
        expected = grouped_product_reference(rows, weight, ends), 1 + weight_gradient_reference(grad, rows, ends)
        for found, exact in zip((out, total), expected, strict=True):
            errors = (found.cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)
            assert errors.max() < (1e-5 if dtype is torch.float32 else 1e-2), (dtype, counts)
