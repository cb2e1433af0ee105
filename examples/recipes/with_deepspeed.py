"""Fits a line with each stage of DeepSpeed's ZeRO. Start it with `shoal run -n 2 -- python FILE`."""

import deepspeed
import shoal.torch  # noqa: F401
import torch
import torch.distributed as dist

deepspeed.init_distributed(dist_backend="shoal")

for stage in 1, 2, 3:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 1))
    zero = {"stage": stage, "reduce_bucket_size": 1024, "stage3_param_persistence_threshold": 0}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.05),
        config={"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero},
    )

    torch.manual_seed(dist.get_rank())
    losses = torch.zeros(16, device=engine.device)
    for step in range(len(losses)):
        x = torch.randn(8, 8, device=engine.device)
        loss = torch.nn.functional.mse_loss(engine(x), x.sum(1, keepdim=True))
        engine.backward(loss)
        engine.step()
        losses[step] = loss.detach() / dist.get_world_size()
    dist.all_reduce(losses)
    if dist.get_rank() == 0:
        print(f"stage {stage}: loss {losses[0]:.6f} -> {losses[-1]:.6f}")
    engine.destroy()

dist.destroy_process_group()
