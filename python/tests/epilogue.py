"""all_reduce_rms_norm, against PyTorch's own arithmetic."""

import torch
import torch.distributed as dist
from ranks import DEVICE, RANK, SIZE, failing, only_on, same, spare_group
from shoal.torch import all_reduce_rms_norm

EPS = 1e-6
FP8 = torch.float8_e4m3fn


def drawn(seed, *shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def problem(*shape, dtype=torch.bfloat16, seed=0):
    """Returns x, the residual, the weight, and the sums that they should give."""
    terms = [drawn(seed + rank, *shape, dtype=dtype) for rank in range(SIZE + 1)]
    return terms[RANK], terms[SIZE], drawn(99, shape[-1], dtype=dtype), sum(t.float() for t in terms).to(dtype)


def normed(sums, weight, offset=0):
    wide = sums.double()
    return (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt() * (weight.double() + offset)).to(sums.dtype)


def test_types_and_shapes():
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for shape in ((4096,), (0, 64), (2, 3, 1001), (70, 4096)):
            x, residual, weight, sums = problem(*shape, dtype=dtype)
            out, new_residual = all_reduce_rms_norm(x, residual, weight, EPS)
            same(new_residual, sums)
            torch.testing.assert_close(out, normed(sums, weight))
            same(x, problem(*shape, dtype=dtype)[0])


def test_a_row_does_not_depend_on_its_batch():
    x, residual, weight, _ = problem(300, 2048)
    whole = all_reduce_rms_norm(x, residual, weight, EPS)[0]
    for rows in (slice(7, 8), slice(5, 9), slice(100, 140)):
        same(all_reduce_rms_norm(x[rows], residual[rows], weight, EPS)[0], whole[rows])


def test_in_place_strided_and_offset():
    x, residual, weight, sums = problem(5, 384)
    want = all_reduce_rms_norm(x, residual, weight, EPS, weight_offset=1.0)[0]
    torch.testing.assert_close(want, normed(sums, weight, 1))
    for a, b in ((x.clone(), residual.clone()), (x.T.contiguous().T, residual.T.contiguous().T)):
        out, new_residual = all_reduce_rms_norm(a, b, weight, EPS, weight_offset=1, out=a, residual_out=b)
        assert out is a and new_residual is b
        same(a, want)
        same(b, sums)
    ones = torch.ones_like(x)
    same(all_reduce_rms_norm(ones, None, weight, EPS)[1], ones * SIZE)


def test_fp8():
    x, residual, weight, _ = problem(6, 512)
    plain = all_reduce_rms_norm(x, residual, weight, EPS)[0].float()

    def check(out, scales):
        same(out.float(), (plain * (1 / scales)).clamp(-448, 448).to(FP8).float())

    given = torch.tensor([0.01], device=DEVICE)
    check(all_reduce_rms_norm(x, residual, weight, EPS, out_dtype=FP8, scale=given)[0], given)
    for groups in (1, 4):
        scales = torch.empty(6, groups, device=DEVICE)
        out = all_reduce_rms_norm(x, residual, weight, EPS, out_dtype=FP8, scale_out=scales)[0]
        torch.testing.assert_close(scales, plain.view(6, groups, -1).abs().amax(-1) / 448)
        check(out, scales.repeat_interleave(512 // groups, -1))


def test_compiled():
    x, residual, weight, _ = problem(4, 256)
    with spare_group() as group:

        def layers(x, residual):
            x, residual = all_reduce_rms_norm(x * 2, residual, weight, EPS, weight_offset=1.0)
            scales = x.new_empty(4, 2, dtype=torch.float32)
            x, _ = all_reduce_rms_norm(
                x, residual, weight, EPS, group=group, out_dtype=FP8, scale_out=scales, residual_out=residual
            )
            return x.float(), residual, scales

        compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
        same(compiled(x, residual), layers(x, residual))


def test_replayed():
    only_on("cuda")
    for rows in (1, 16, 256):
        x, residual, weight, _ = problem(rows, 4096)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = all_reduce_rms_norm(x, residual, weight, EPS)
        for seed in (10, 20):
            fresh = problem(rows, 4096, seed=seed)
            x.copy_(fresh[0]), residual.copy_(fresh[1])
            graph.replay()
            same(results, all_reduce_rms_norm(x, residual, weight, EPS))
            same(results[1], fresh[3])


def test_no_silent_gradient():
    x, residual, weight, _ = problem(2, 8)
    out, _ = all_reduce_rms_norm(x, residual, weight.requires_grad_(), EPS)
    try:
        out.sum().backward()
    except RuntimeError as error:
        assert "no autograd formula" in str(error)
    else:
        raise AssertionError("the backward pass did not fail")


def test_bad_arguments():
    x, residual, weight, _ = problem(4, 96)
    scales = torch.empty(4, 4, device=DEVICE)
    for pattern, call in {
        r"residual is \[2, 96\]": lambda: all_reduce_rms_norm(x, residual[:2], weight, EPS),
        "weight is .* of Float; pass": lambda: all_reduce_rms_norm(x, residual, weight.float(), EPS),
        "takes float32, float16 or bfloat16": lambda: all_reduce_rms_norm(x.double(), None, weight.double(), EPS),
        "epsilon is -1": lambda: all_reduce_rms_norm(x, residual, weight, -1),
        "needs either a given scale": lambda: all_reduce_rms_norm(x, residual, weight, EPS, out_dtype=FP8),
        "a group of 24": lambda: all_reduce_rms_norm(x, residual, weight, EPS, out_dtype=FP8, scale_out=scales),
        "overlap": lambda: all_reduce_rms_norm(x, residual, weight, EPS, out=x, residual_out=x),
    }.items():
        with failing("invalid", pattern):
            call()
    dist.barrier()


def test_options_that_differ():
    x, residual, weight, _ = problem(4, 96)
    with spare_group() as group, failing("mismatch", "epsilon 1e-05"):
        all_reduce_rms_norm(x, residual, weight, 1e-5 if RANK == 1 else EPS, group=group)
        dist.barrier(group)
