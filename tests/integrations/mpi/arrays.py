"""An mpi4py program, which ends with a mistake on rank 1."""

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size

total = np.empty(1000)
world.Allreduce(np.full(1000, rank + 1.0), total)
assert (total == size * (size + 1) / 2).all()
assert world.bcast({"from": rank}, root=1) == {"from": 1}
assert world.allgather("x" * rank) == ["x" * other for other in range(size)]
assert world.allreduce(1) == size

counts = [other + 1 for other in range(size)]
gathered = np.empty(sum(counts), np.int32)
world.Gatherv(np.full(rank + 1, rank, np.int32), [gathered, counts] if rank == 0 else None)
assert rank > 0 or (gathered == np.repeat(range(size), counts)).all()
part = np.empty(rank + 1)
world.Reduce_scatter(np.ones(sum(counts)), part, counts)
assert (part == size).all()

columns = np.full((4, 2), rank, np.int32)
column = MPI.INT.Create_vector(4, 1, 2).Commit()
world.Bcast([columns, 1, column], root=1)
assert (columns == [1, rank]).all()

arrays = [np.full(3, float(i)) for i in range(20)]
MPI.Request.Waitall([world.Iallreduce(MPI.IN_PLACE, array) for array in arrays])
assert all((array == i * size).all() for i, array in enumerate(arrays))

try:
    world.Allreduce(MPI.IN_PLACE, np.zeros(5 if rank == 1 else 4))
except MPI.Exception as error:
    print(f"{error}\n", end="")
