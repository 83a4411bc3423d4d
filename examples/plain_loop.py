"""Prune a ResNet-18 in a plain PyTorch loop, and shrink it midway so that the last epochs run faster."""

import torch
import torch.nn.functional as F
import torchvision
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import prune_kit

EPOCHS, RAMP_EPOCHS = 6, 3

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None].expand(-1, 3, -1, -1)
loader = DataLoader(TensorDataset(images, torch.tensor(digits.target)), 64, shuffle=True, drop_last=True)

model = torchvision.models.resnet18(num_classes=10)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
pruner = prune_kit.Pruner(model, images[:2], keep_params=0.25)
pruner.attach(optimizer)  # pruned weights go back to zero after each optimizer step

for epoch in range(EPOCHS):
    pruner.step(min(epoch / RAMP_EPOCHS, 1.0))
    if epoch == RAMP_EPOCHS:
        pruner.shrink_in_place()  # the optimizer's momentum is cut with the weights
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss:.3f}, {sum(p.numel() for p in model.parameters()):,} parameters")

prune_kit.save(model, "pruned.pt")
