"""Lightning: train on the UCI handwritten digits, save, and resume from the checkpoint."""

import tempfile
from pathlib import Path

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shampoo_ref.adapters.torch import recommended


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return recommended(self, lr=0.01)


def fit(epochs: int, resume_from: Path | None = None) -> lightning.Trainer:
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(pixels).float() / 16, torch.tensor(digits))
    trainer = lightning.Trainer(
        max_epochs=epochs, devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(Classifier(), DataLoader(data, batch_size=128), ckpt_path=resume_from)
    print(f"epoch {epochs}: loss {trainer.callback_metrics['loss']:.3f}")
    return trainer


def main() -> lightning.Trainer:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "last.ckpt")
        fit(epochs=1).save_checkpoint(checkpoint)
        return fit(epochs=4, resume_from=checkpoint)


if __name__ == "__main__":
    main()
