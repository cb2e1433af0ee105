"""mpi4py's buffer all-reduce, which the test expects to be offloaded four times, and left to MPI once."""

from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, ranks, count = world.rank, world.size, 50_000
mine = array("d", (rank + i for i in range(count)))
got = array("d", bytes(8 * count))

world.Allreduce(mine, got)
assert got == array("d", (ranks * i + sum(range(ranks)) for i in range(count)))

copy = world.Dup()
copy.Allreduce(MPI.IN_PLACE, mine, MPI.MAX)
assert mine == array("d", (ranks - 1 + i for i in range(count)))
copy.Free()

bits = array("q", [1 << rank] * count)
world.Allreduce(MPI.IN_PLACE, bits, MPI.BOR)
assert set(bits) == {(1 << ranks) - 1}

# The test turns compression on, which must pass over complex numbers.
pairs = array("f", range(count))
world.Allreduce(MPI.IN_PLACE, [pairs, MPI.C_FLOAT_COMPLEX])
assert pairs == array("f", range(0, ranks * count, ranks))


def add(source, target, _type):
    memoryview(target).cast("d")[0] += memoryview(source).cast("d")[0]


total = array("d", [1])
world.Allreduce(MPI.IN_PLACE, total, MPI.Op.Create(add, commute=True))
assert total[0] == ranks

print(f"rank {rank} is right\n", end="")
