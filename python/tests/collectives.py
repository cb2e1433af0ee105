"""Every collective gives the right values: at once and asynchronously, on flat and on strided tensors."""

import functools
import itertools

import torch
import torch.distributed as dist
from ranks import (
    DEVICE,
    NEXT,
    PREVIOUS,
    RANK,
    SIZE,
    WAIT_LIMIT,
    backend_of,
    blank,
    failing,
    only_on,
    same,
    total,
    values,
)

Op = dist.ReduceOp
RANKS = range(SIZE)
ROOT = SIZE - 1

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def transposed(tensor):
    return tensor.mT.contiguous().mT


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def in_every_form(test):
    def run():
        # In the last, the ranks' layouts differ.
        for asynchronous, lay in itertools.product((False, True), (torch.clone, with_gaps, None)):

            def call(collective, *arguments, asynchronous=asynchronous, **options):
                work = collective(*arguments, **options, async_op=asynchronous)
                assert work.wait() if asynchronous else work is None

            test(call, lay or (transposed if RANK % 2 else torch.clone))

    return run


@in_every_form
def test_all_reduce(call, lay):
    for shape in (3, 5), (0, 2), (513, 257):
        tensor = lay(values(RANK, *shape))
        call(dist.all_reduce, tensor)
        same(tensor, total(*shape))


@in_every_form
def test_reduce_and_broadcast(call, lay):
    tensor = lay(values(RANK, 3, 5))
    call(dist.reduce, tensor, ROOT)
    same(tensor, total(3, 5) if RANK == ROOT else values(RANK, 3, 5))
    call(dist.broadcast, tensor, ROOT)
    same(tensor, total(3, 5))


@in_every_form
def test_all_gather(call, lay):
    whole = lay(blank(2 * SIZE, 3))
    call(all_gather_single, whole, lay(values(RANK, 2, 3)))
    same(whole, torch.cat([values(r, 2, 3) for r in RANKS]))
    for rows in [2] * SIZE, RANKS:
        parts = [lay(blank(n, 3)) for n in rows]
        call(dist.all_gather, parts, lay(values(RANK, rows[RANK], 3)))
        same(parts, [values(r, rows[r], 3) for r in RANKS])


@in_every_form
def test_reduce_scatter(call, lay):
    part = lay(blank(2, 3))
    call(reduce_scatter_single, part, lay(values(RANK, 2 * SIZE, 3)))
    same(part, total(2 * SIZE, 3).chunk(SIZE)[RANK])
    for rows in [2] * SIZE, list(RANKS):
        part = lay(blank(rows[RANK], 3))
        call(dist.reduce_scatter, part, [lay(p) for p in values(RANK, sum(rows), 3).split(rows)])
        same(part, total(sum(rows), 3).split(rows)[RANK])


@in_every_form
def test_gather_and_scatter(call, lay):
    parts = [lay(blank(2, 3)) for _ in RANKS] if RANK == ROOT else None
    call(dist.gather, lay(values(RANK, 2, 3)), parts, ROOT)
    if parts:
        same(parts, [values(r, 2, 3) for r in RANKS])
    part = lay(blank(2, 3))
    call(dist.scatter, part, parts, ROOT)
    same(part, values(RANK, 2, 3))


@in_every_form
def test_all_to_all(call, lay):
    output = lay(blank(2 * SIZE, 3))
    call(dist.all_to_all_single, output, lay(values(RANK, 2 * SIZE, 3)))
    same(output, torch.cat([values(r, 2 * SIZE, 3).chunk(SIZE)[RANK] for r in RANKS]))

    sent, expected = (
        [values(RANK + r, RANK + 2 * r, 3) for r in RANKS],
        [values(RANK + r, r + 2 * RANK, 3) for r in RANKS],
    )
    outputs = [lay(blank(*part.shape)) for part in expected]
    call(dist.all_to_all, outputs, [lay(part) for part in sent])
    same(outputs, expected)
    output = lay(blank(sum(map(len, expected)), 3))
    call(dist.all_to_all_single, output, lay(torch.cat(sent)), list(map(len, expected)), list(map(len, sent)))
    same(output, torch.cat(expected))


def test_in_place():
    whole = blank(SIZE, 4)
    whole[RANK] = values(RANK, 4)
    all_gather_single(whole.view(-1), whole[RANK])
    same(whole, torch.stack([values(r, 4) for r in RANKS]))
    whole = values(RANK, SIZE, 4)
    reduce_scatter_single(whole[RANK], whole.view(-1))
    same(whole[RANK], total(SIZE, 4)[RANK])
    for rows in None, [1] * SIZE:
        whole = values(RANK, SIZE, 4)
        dist.all_to_all_single(whole, whole, rows, rows)
        same(whole, torch.stack([values(r, SIZE, 4)[RANK] for r in RANKS]))


def test_reductions():
    arithmetic = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MIN: torch.minimum, Op.MAX: torch.maximum}
    bitwise = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    floats = torch.float16, torch.bfloat16, torch.float32, torch.float64
    shorts = [torch.int16] if DEVICE.type == "cpu" else []
    for dtype in *floats, *shorts, torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool:
        for op, combine in (arithmetic if dtype in floats else arithmetic | bitwise).items():
            given = [(values(r, 40) - 1).to(dtype) for r in RANKS]
            tensor = given[RANK].clone()
            dist.all_reduce(tensor, op)
            same(tensor.view(torch.uint8), functools.reduce(combine, given).view(torch.uint8))
    tensor = values(RANK, 40) * SIZE
    dist.all_reduce(tensor, Op.AVG)
    same(tensor, total(40))
    for dtype, factor in itertools.product(floats, (0.5, torch.tensor([0.5], device=DEVICE))):
        tensor = values(RANK, 40, dtype=dtype)
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor))
        same(tensor, total(40, dtype=dtype) / 2)


def test_unusual_tensors():
    tensor = values(RANK, 6) * (1 + 2j)
    dist.group.WORLD.allreduce(tensor).wait()
    same(tensor, total(6) * (1 + 2j))
    for dtype in torch.int16, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.complex128:
        parts = [blank(r + 1, dtype=dtype) for r in RANKS]
        dist.group.WORLD.allgather(parts, values(RANK, RANK + 1, dtype=dtype)).wait()
        same([p.view(torch.uint8) for p in parts], [values(r, r + 1, dtype=dtype).view(torch.uint8) for r in RANKS])
    scalar, leaf = values(RANK), transposed(values(RANK, 3, 5)).requires_grad_()
    with torch.inference_mode():
        frozen = transposed(values(RANK, 3, 5))
    for tensor in scalar, leaf, frozen:
        dist.all_reduce(tensor)
        same(tensor.detach(), total(*tensor.shape))


def test_eight_bit_floats():
    for dtype in torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz:
        tensor = values(RANK, 40, dtype=dtype)
        dist.all_reduce(tensor)
        same(tensor.float(), total(40, dtype=dtype).float())


def test_lists_that_lie_end_to_end_are_not_copied():
    only_on("cpu")
    whole, mine = blank(SIZE, 4), values(RANK, 4)
    for parts, copied in (list(whole), False), (list(whole)[::-1], True):
        with torch.profiler.profile() as profile:
            dist.all_gather(parts, mine)
        same(parts, [values(r, 4) for r in RANKS])
        assert any(event.name == "aten::copy_" for event in profile.events()) == copied


def test_sparse_tensors():
    def rows(rank):  # the first rank has none
        return values(rank, 6, 3) * (torch.arange(6, device=DEVICE) % 3 < rank)[:, None]

    for sparse_dim, op in itertools.product((1, 2), (Op.SUM, Op.AVG)):
        tensor = (rows(RANK) * SIZE).to_sparse(sparse_dim)
        (result,) = dist.all_reduce(tensor, op, async_op=True).get_future().wait()
        assert tensor.is_coalesced()
        same([tensor.to_dense(), result.to_dense()], [sum(map(rows, RANKS)) * (SIZE if op == Op.SUM else 1)] * 2)
    with failing("mismatch", "give all ranks one shape"):
        dist.all_reduce(values(RANK, 4 + RANK).to_sparse())


def test_objects():
    gathered = [None] * SIZE
    dist.all_gather_object(gathered, "x" * RANK)
    assert gathered == ["x" * r for r in RANKS]
    box = [{"from": RANK}]
    dist.broadcast_object_list(box, ROOT)
    assert box == [{"from": ROOT}]


def test_coalescing():
    tensors = [values(RANK, 5), values(RANK, 9, dtype=torch.int64)]
    with dist._coalescing_manager(device=DEVICE, async_ops=True) as works:
        for tensor in tensors:
            dist.all_reduce(tensor)
    works.wait()
    same(tensors, [total(5), total(9, dtype=torch.int64)])


def test_forms_that_only_some_versions_call():
    whole, lists = blank(SIZE, 4), [[blank(2), blank(3)] for _ in RANKS]
    if hasattr(dist.ProcessGroup, "gather_single"):
        options = torch._C._distributed_c10d.GatherOptions()
        options.rootRank = ROOT
        dist.group.WORLD.gather_single(whole, values(RANK, 4), options).wait()
        same(whole, torch.stack([values(r, 4) for r in RANKS]) if RANK == ROOT else blank(SIZE, 4))
    dist.group.WORLD.allgather_coalesced(lists, [values(RANK, 2), values(RANK, 3)]).wait()
    same(lists, [[values(r, 2), values(r, 3)] for r in RANKS])


def test_the_overloads_of_a_process_group():
    world, everyone = dist.group.WORLD, [values(r, SIZE) for r in RANKS]
    most = torch.stack(everyone).amax(0)
    for by_name in False, True:

        def call(method, by_name=by_name, **arguments):
            arguments["timeout"] = WAIT_LIMIT
            (method(**arguments) if by_name else method(*arguments.values())).wait()

        call(world.allreduce, tensor=(tensor := values(RANK, SIZE)), op=Op.MAX)
        same(tensor, most)
        call(world.reduce, tensor=(tensor := values(RANK, SIZE)), root=ROOT, op=Op.MAX)
        same(tensor, most if RANK == ROOT else everyone[RANK])
        call(world.broadcast, tensor=tensor, root=ROOT)
        same(tensor, most)
        call(world.allgather, output_tensors=(parts := [blank(SIZE) for _ in RANKS]), input_tensor=everyone[RANK])
        same(parts, everyone)
        parts = [blank(SIZE) for _ in RANKS] if RANK == ROOT else []
        call(world.gather, output_tensors=parts, input_tensor=everyone[RANK], root=ROOT)
        call(world.scatter, output_tensor=tensor, input_tensors=parts, root=ROOT)
        same(tensor, everyone[RANK])
        call(world.reduce_scatter, output=tensor, input=[everyone[RANK]] * SIZE, op=Op.MAX)
        same(tensor, most)
        call(world.alltoall_base, output=tensor, input=everyone[RANK], output_split_sizes=[], input_split_sizes=[])
        same(tensor, torch.stack(everyone)[:, RANK])
        call(world.barrier)


def test_source_ranks_and_sequence_numbers():
    world, tensor = dist.group.WORLD, values(RANK, 4)
    counter = world if torch.__version__ >= (2, 14) else backend_of(world)
    before = counter._get_sequence_number_for_group()
    dist.all_reduce(tensor)
    if RANK == 0:
        work = world.send([tensor], dstRank=1, tag=0)
        work.wait()
        with failing("invalid", "only a lone receive"):
            work._source_rank()
    elif RANK == 1:
        work = world.recv([tensor], srcRank=0, tag=0)
        assert work.wait() and work._source_rank() == 0
    dist.barrier()
    assert counter._get_sequence_number_for_group() == before + 2


def test_functional_collectives():
    from torch.distributed import _functional_collectives as functional

    world, mine = dist.group.WORLD, values(RANK, SIZE, 2)
    same(functional.all_reduce(mine, "sum", world) + 0, total(SIZE, 2))
    same(functional.broadcast(mine, ROOT, world) + 0, values(ROOT, SIZE, 2))
    same(functional.all_gather_tensor(mine, 0, world) + 0, torch.cat([values(r, SIZE, 2) for r in RANKS]))
    same(functional.reduce_scatter_tensor(mine, "sum", 0, world) + 0, total(SIZE, 2)[RANK : RANK + 1])
    exchanged = functional.all_to_all_single(mine, None, None, world)
    same(exchanged + 0, torch.stack([values(r, SIZE, 2)[RANK] for r in RANKS]))


def test_send_and_recv():
    for tensor in with_gaps(values(RANK, 3, 5)), values(RANK, 3, 5, dtype=torch.uint64):
        if RANK > 0:
            assert dist.recv(tensor, PREVIOUS, tag=7) == PREVIOUS
        if RANK < ROOT:
            dist.send(tensor, NEXT, tag=7)
        same(tensor.float(), values(0, 3, 5))


def test_a_batch_larger_than_the_links_hold():
    length = 1 << (24 if DEVICE.type == "cuda" else 21)
    received = blank(length)
    ring = [dist.P2POp(dist.isend, values(RANK, length), NEXT), dist.P2POp(dist.irecv, received, PREVIOUS)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(received, values(PREVIOUS, length))


def test_bad_arguments_change_nothing():
    world, mine = dist.group.WORLD, values(RANK, 4)
    for pattern, attempt in {
        f"give it {SIZE} ranks x 4": lambda: all_gather_single(blank(5), mine),
        "one type": lambda: all_gather_single(blank(4 * SIZE, dtype=torch.int32), mine),
        "one for each rank": lambda: dist.all_gather([blank(4)], mine),
        "add up to its 4 rows": lambda: dist.all_to_all_single(blank(4), mine, [5] * SIZE, [5] * SIZE),
        "can only be summed": lambda: dist.all_reduce(mine.to_sparse(), Op.MAX),
        "clone": lambda: dist.all_reduce(mine.expand(2, 4)),
        "wider type": lambda: dist.all_reduce(mine.byte().view(torch.float8_e8m0fnu)),
        "does not apply": lambda: dist.all_reduce(mine, Op.BAND),
        "ranks run from 0": lambda: world.broadcast(mine, SIZE),
        "give one": lambda: world.allreduce([mine, mine]),
    }.items():
        with failing("invalid", pattern):
            attempt()
    dist.all_reduce(mine)
    same(mine, total(4))
