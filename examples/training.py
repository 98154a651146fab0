"""An ordinary training script, in which only the loader's class is bufsrv's.

python examples/training.py          with bufsrv.torch.DataLoader
python examples/training.py stock    with PyTorch's own: the same batches, and the same results
"""

import sys
from typing import Any

import torch
from torch import nn

import bufsrv.torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Spots(torch.utils.data.Dataset[dict[str, Any]]):  # type: ignore[misc]
    """Noisy images, in each of which one of the three channels has a bright spot."""

    def __len__(self) -> int:
        return 512

    def __getitem__(self, index: int) -> dict[str, Any]:
        image, label = torch.randint(128, (3, 32, 32), dtype=torch.uint8), index % 3
        top, left = torch.randint(24, (2,))
        image[label, top : top + 8, left : left + 8] = 255
        return {"image": image, "label": label, "file": f"{index}.png"}


def train(loader: Any, epochs: int, rate: float) -> None:
    layers = nn.Conv2d(3, 8, 4, 4), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    model = nn.Sequential(*layers).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for epoch in range(epochs):
        right = seen = 0
        for batch in loader:
            images, labels = batch["image"].to(DEVICE), batch["label"].to(DEVICE)
            scores = model(images / 255)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            right += int((scores.argmax(1) == labels).sum())
            seen += len(batch["file"])
        sys.stdout.write(f"rate {rate}, epoch {epoch}: {right} of {seen} right\n")


def main() -> None:
    torch.manual_seed(0)
    if "stock" in sys.argv:
        loader = torch.utils.data.DataLoader(Spots(), 32, shuffle=True, num_workers=2)
    else:
        loader = bufsrv.torch.DataLoader(Spots(), 32, shuffle=True, num_workers=2, device=DEVICE)
    train(loader, epochs=3, rate=0.02)


if __name__ == "__main__":
    main()
