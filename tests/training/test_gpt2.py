"""A tiny GPT-2 on real text ends with the weights of one process that takes each window as one batch."""

import contextlib
import os
import pathlib
import pydoc_data.topics

import pytest
import torch
import torch.distributed as dist

from tests.ranks.harness import die
from tests.support import import_library, on_ranks, outcomes
from tests.training.loaders import make

transformers = import_library("transformers")
GPT2Config, GPT2LMHeadModel = transformers.GPT2Config, transformers.GPT2LMHeadModel

# Lines of the Python language reference, as bytes.
LINES = [list(line.encode()[:48]) for line in pydoc_data.topics.topics["assignment"].splitlines() if len(line) > 2][:41]


def collate(numbers):
    rows = [torch.tensor(LINES[number]) for number in numbers]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels, "numbers": numbers}


def targets(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def loss_of(model, batch):
    logits = model(input_ids=batch["input_ids"]).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])


def new_model():
    torch.manual_seed(0)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=48, n_embd=16, n_layer=1, n_head=2, **dropouts))
    return model.double(), torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)


def weights_of(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def train(kind, killed_at=None):
    model, optimizer = new_model()
    loader = make(kind, range(len(LINES)), 2, collate_fn=collate, count=targets)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if os.path.exists("saved.pt"):
        for name, state in torch.load("saved.pt").items():
            parts[name].load_state_dict(state)
    network = torch.nn.parallel.DistributedDataParallel(model)
    windows = []
    for window in loader.windows(3):
        windows.append([])
        for step, batch in enumerate(window, 1):
            with network.no_sync() if step < len(window) else contextlib.nullcontext():
                (loss_of(network, batch) * loader.loss_weight).backward()
            windows[-1] += [] if loader.is_padding else batch["numbers"]
            if (len(windows), step) == killed_at and not dist.get_rank():
                torch.save({name: part.state_dict() for name, part in parts.items()}, "saved.pt")
                die()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model), windows


@pytest.mark.parametrize(
    ("kind", "world"), [("indexed", 2), ("indexed", 3), ("presharded", 2), ("stream", 3), ("shards", 2)]
)
def test_ddp_with_accumulation_equals_one_process_also_when_it_is_killed_in_a_window(kind, world):
    weights, shares = zip(*on_ranks(world, lambda _: train(kind)))
    windows = [[number for part in parts for number in part] for parts in zip(*shares)]
    assert sorted(number for window in windows for number in window) == list(range(len(LINES)))

    model, optimizer = new_model()
    start = weights_of(model)
    for window in windows:
        loss_of(model, collate(window)).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights[0], weights_of(model), rtol=0, atol=1e-10)
    assert (weights[0] - start).abs().max() > 0.01

    assert isinstance(outcomes(world, lambda _: train(kind, killed_at=(2, 2)))[0], ChildProcessError)
    assert pathlib.Path("saved.pt").exists()
    torch.testing.assert_close(on_ranks(world, lambda _: train(kind))[0][0], weights[0], rtol=0, atol=1e-12)
