"""Train on noisy digits. Kill it at any moment and start it again: it ends with the same weights.

    torchrun --standalone --nproc-per-node 2 examples/train_resumable.py checkpoint.pt

Started again on another number of processes, it still sees each of the epoch's remaining samples once.
"""

import argparse
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

import reloader


class NoisyDigits(Dataset):
    def __init__(self):
        self.pixels, self.labels = map(torch.tensor, load_digits(return_X_y=True))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.pixels[index].float() / 16 + 0.1 * torch.randn(64), self.labels[index]


def train(path, epochs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    network = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = reloader.distribute(DataLoader(NoisyDigits(), batch_size=32, shuffle=True), "train")

    parts, first_epoch = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if os.path.exists(path):
        checkpoint = torch.load(path, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        first_epoch = checkpoint["loader"]["epoch"]

    for epoch in range(first_epoch, epochs):
        for step, (images, labels) in enumerate(loader, 1):
            loss = nn.functional.cross_entropy(network(images), labels)
            optimizer.zero_grad()
            (loss * loader.loss_weight).backward()
            optimizer.step()
            if step % 10 == 0 and int(os.environ.get("RANK", 0)) == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.tmp")
                os.replace(f"{path}.tmp", path)  # a kill leaves the old checkpoint or the new one, never half of one
                print(f"epoch {epoch}: saved, loss {loss.item():.3f}")
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--epochs", type=int, default=200)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    model = train(arguments.checkpoint, arguments.epochs)
    if int(os.environ.get("RANK", 0)) == 0:
        print(f"Done. The weights sum to {sum(weights.double().sum().item() for weights in model.parameters())!r}.")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
