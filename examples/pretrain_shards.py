"""Pre-train a tiny language model on text files, with bytes as tokens. Each file is a shard, and each line a document.

    torchrun --standalone --nproc-per-node 2 examples/pretrain_shards.py checkpoint.pt docs/*.md

Kill it at any moment and start it again: it reads only the files that were open or still to come, and ends with the
same weights. Started again on another number of processes or workers, or under plain `python`, it still trains on each
of the epoch's remaining rows once.
"""

import argparse
import os
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import reloader

CONTEXT, WIDTH = 64, 64
END, FILL = 256, 257  # the tokens after the 256 bytes


def read_and_pack(path):
    """Shuffle one file's documents, and join them into rows of CONTEXT + 1 tokens that overlap by one."""
    with open(path, "rb") as file:
        documents = [line for line in file.read().splitlines() if line]
    random.shuffle(documents)  # Shards has seeded this for the epoch and the file
    tokens = [END]
    for document in documents:
        tokens += [*document, END]
        while len(tokens) > CONTEXT:
            yield torch.tensor(tokens[: CONTEXT + 1])
            del tokens[:CONTEXT]
    if len(tokens) > 1:
        yield torch.tensor(tokens + [FILL] * (CONTEXT + 1 - len(tokens)))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(FILL + 1, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        # With dropout, the checkpoint would need each rank's random state too.
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, END + 1)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.block(self.tokens(tokens) + self.places.weight, mask, is_causal=True))


def train(path, files, epochs, workers=0):
    torch.manual_seed(0)
    model = LanguageModel()
    network = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    data = reloader.Shards(sorted(files), read_and_pack, shuffle=True)
    loader = reloader.distribute(DataLoader(data, batch_size=8, num_workers=workers), "train")

    parts, first_epoch = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if os.path.exists(path):
        checkpoint = torch.load(path, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        first_epoch = checkpoint["loader"]["epoch"]

    for epoch in range(first_epoch, epochs):
        for step, rows in enumerate(loader, 1):
            loss = nn.functional.cross_entropy(network(rows[:, :-1]).transpose(1, 2), rows[:, 1:], ignore_index=FILL)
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
    parser.add_argument("files", nargs="+")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--workers", type=int, default=0)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    model = train(arguments.checkpoint, arguments.files, arguments.epochs, arguments.workers)
    if int(os.environ.get("RANK", 0)) == 0:
        print(f"Done. The weights sum to {sum(weights.double().sum().item() for weights in model.parameters())!r}.")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
