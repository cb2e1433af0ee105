"""Sums across two JAX processes. Run it with the library preloaded."""

import socket

import numpy as np
from numpy.testing import assert_array_equal
from ranks import launch, uses_shoal

with socket.create_server(("127.0.0.1", 0)) as probe:
    COORDINATOR = f"127.0.0.1:{probe.getsockname()[1]}"


def psum(rank, world):
    import jax  # after the fork, since it starts threads
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.distributed.initialize(
        COORDINATOR,
        num_processes=world.size,
        process_id=rank,
        local_device_ids=[0],
        cluster_detection_method="deactivate",
        coordinator_bind_address=COORDINATOR,
    )
    assert jax.device_count() == world.size
    mesh, split = Mesh(np.array(jax.devices()), ("ranks",)), PartitionSpec("ranks")
    add = jax.jit(jax.shard_map(lambda x: jax.lax.psum(x, "ranks"), mesh=mesh, in_specs=split, out_specs=split))
    for count in (1000, 4 << 20):
        for turn in range(3):
            inputs = [np.arange(count, dtype=np.float32) % 1000 + 7 * turn + r for r in range(world.size)]
            summed = add(jax.make_array_from_process_local_data(NamedSharding(mesh, split), inputs[rank]))
            assert_array_equal(np.asarray(summed.addressable_data(0)), sum(inputs))
    assert uses_shoal()
    jax.distributed.shutdown()


launch(2, psum)
