"""Classify scikit-learn's 1,797 digits on several processes, and check the result against one process.

    torchrun --standalone --nproc-per-node 2 examples/digits.py

The digits are a copy of the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from
the UCI Machine Learning Repository (CC BY 4.0).
"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, DistributedSampler

import reloader


class DigitLoader(DataLoader):
    """A subclass with its own arguments, its own dataset and a `collate_fn` that refers to it."""

    def __init__(self, pixels, *, brightest, rows):
        self.brightest = brightest
        super().__init__(list(pixels), batch_size=rows, drop_last=True, collate_fn=self.scale)

    def scale(self, images):
        return torch.stack(images) / self.brightest


def fit_classifier(images, labels):
    """A linear model by ridge regression, which every rank can compute for itself."""
    weights = torch.linalg.solve(images.T @ images + torch.eye(64), images.T @ torch.eye(10).double()[labels])
    model = torch.nn.Linear(64, 10, bias=False).double().requires_grad_(False)
    model.weight.copy_(weights.T)
    return model


def main():
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    if world > 1:
        dist.init_process_group("nccl" if on_gpus else "gloo")

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    model = fit_classifier(pixels[:1000] / 16, labels[:1000]).to(device)
    with reloader.replace_dataloader_init_method():
        loader = DigitLoader(pixels, brightest=16, rows=64)

    # Step by step: give the loader another sampler, and sort by the indices that it has tracked.
    sampler = DistributedSampler(loader.dataset, num_replicas=world, rank=rank, shuffle=True)
    rebuilt = reloader.update_dataloader(loader, sampler, mode="predict")
    scores = torch.cat([model(batch.to(device)) for batch in rebuilt]).cpu()
    indices = torch.tensor([index for batch in rebuilt.batch_sampler.seen_batch_indices for index in batch])
    indices, scores = reloader.gather((indices, scores))
    by_hand = torch.full((len(pixels), 10), torch.nan, dtype=scores.dtype)
    by_hand[indices] = scores  # DistributedSampler pads with repeats, which land on their own rows again

    # The same in one call, with no repeats.
    result = reloader.predict(model, loader)

    alone = model((pixels / 16).to(device)).cpu()
    torch.testing.assert_close(by_hand, alone)
    torch.testing.assert_close(result.outputs, alone)
    if rank == 0:
        accuracy = (result.outputs.argmax(1) == labels)[1000:].double().mean()
        print(f"{len(result)} digits through a {type(rebuilt).__name__}, world size {world}, on {device.type}.")
        print(f"Every row equals the one-process result. Accuracy on {len(pixels) - 1000} held out: {accuracy:.1%}.")
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
