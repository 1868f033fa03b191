"""Tell three spirals apart, in one process: python spirals.py CHECKPOINT"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 12
BATCH_SIZE = 64


def make_data():
    generator = torch.Generator().manual_seed(1)
    labels = torch.arange(768) % 3
    radius = torch.rand(768, generator=generator)
    angle = 3 * radius + 2.094 * labels + 0.15 * torch.randn(768, generator=generator)
    return TensorDataset(4 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels)


def make_model_and_optimizer():
    torch.manual_seed(2)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 3))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8)


def main(checkpoint):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, optimizer = make_model_and_optimizer()
    model.to(device)
    loader = DataLoader(make_data(), batch_size=BATCH_SIZE, shuffle=True)
    for epoch in range(EPOCHS):
        for points, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
    torch.save(model.state_dict(), checkpoint)


if __name__ == "__main__":
    main(sys.argv[1])
