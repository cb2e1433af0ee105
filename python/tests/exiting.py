"""A process's groups outlast its exit handlers, and a daemon thread that waits in one does not spoil its exit."""

import atexit
import contextlib
import os
import threading
import time

import shoal.torch
import torch
import torch.distributed as dist


@atexit.register  # before the first group, so it runs after any handler that the backend adds
def last_call():
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    os.write(1, b"the exit handler summed %d\n" % int(tensor))
    if dist.get_rank() == 1:  # which must leave last, or the threads would hear of that
        with contextlib.suppress(shoal.Error):
            dist.recv(tensor, 0)


dist.init_process_group("shoal")
dist.irecv(torch.ones(1), tag=9).get_future().add_done_callback(lambda _: os.write(1, b"the receive ended\n"))
if dist.get_rank() == 0:
    for tag in range(4):
        threading.Thread(target=dist.recv, args=(torch.ones(1), 1), kwargs={"tag": tag}, daemon=True).start()
    time.sleep(0.2)  # for them to start waiting
