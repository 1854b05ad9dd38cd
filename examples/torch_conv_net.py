"""A conv net in plain Torch, on scikit-learn's copy of the UCI handwritten digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from shampoo_ref.adapters.torch import recommended


def main(steps: int = 100) -> float:
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels).float().view(-1, 1, 8, 8) / 16, torch.tensor(digits)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.GELU(), nn.Conv2d(8, 16, 3, stride=2), nn.GELU()),
        *(nn.Flatten(), nn.Linear(64, 10)),
    )
    optimizer = recommended(model, lr=0.01, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)
    print(optimizer.summary())

    for batch in torch.randint(1500, (steps, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()

    accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).float().mean().item()
    print(f"held-out accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
