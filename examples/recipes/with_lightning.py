"""Fits a line with Lightning, which starts the second rank itself. Start it with `python FILE`."""

import lightning
import shoal.torch  # noqa: F401
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset


class Line(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
        self.losses: list[float] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
        self.losses.append(self.all_gather(loss).mean().item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
inputs = torch.randn(256, 8)
model = Line()
trainer = lightning.Trainer(
    strategy=DDPStrategy(process_group_backend="shoal"),
    accelerator="cpu",
    devices=2,
    max_epochs=1,
    barebones=True,
)
trainer.fit(model, DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8))
if trainer.is_global_zero:
    print(f"loss {model.losses[0]:.6f} -> {model.losses[-1]:.6f}")
