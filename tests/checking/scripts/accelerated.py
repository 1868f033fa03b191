"""Accelerate wraps the model, splits the loaders and picks the device."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_loader(count, shuffle):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
    return DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(dim=1)), 8, shuffle=shuffle)


def main():
    accelerator = Accelerator()
    set_seed(0, device_specific=True)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, train_loader, test_loader = accelerator.prepare(
        model, optimizer, make_loader(256, shuffle=True), make_loader(50, shuffle=False)
    )

    for _ in range(2):
        for inputs, labels in train_loader:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()

    model.eval()
    correct = []
    for inputs, labels in test_loader:
        with torch.no_grad():
            predictions = model(inputs).argmax(dim=1)
        # The last batch is padded with duplicates, which this call drops.
        predictions, labels = accelerator.gather_for_metrics((predictions, labels))
        correct += (predictions == labels).tolist()
    accelerator.print("Accuracy:", sum(correct) / len(correct))
    accelerator.save(accelerator.unwrap_model(model).state_dict(), "model.pt")
    accelerator.end_training()


if __name__ == "__main__":
    main()
