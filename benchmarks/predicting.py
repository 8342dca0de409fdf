"""Ordered prediction with small models on two processes, where the overhead shows."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import reloader
from benchmarks import peers
from benchmarks.measure import FLOOR, OURS, Row, extra_memory, race, touch_free_memory
from reloader.lightning import OrderedPredictionWriter


class Mlp(nn.Module):
    def __init__(self, extra=lambda logits: {}):
        super().__init__()
        self.body, self.head, self.extra = nn.Sequential(nn.Linear(32, 64), nn.ReLU()), nn.Linear(64, 10), extra

    def forward(self, batch):
        features = self.body(batch[0])
        logits = self.head(features)
        return {
            "logits": logits,
            "label": logits.argmax(1),
            "features": features[:, :16].contiguous(),
            **self.extra(logits),
        }

    def training_step(self, batch):
        return self(batch)["logits"].square().mean()


class OneByOne(Dataset):
    """Hides that it is a `TensorDataset`, whose batches reloader takes in one indexing operation."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return (self.rows[index],)


def with_writer(model, loader):
    writer = OrderedPredictionWriter()
    running = peers.trainer(callbacks=[writer])
    running.predict(peers.Module(model), reloader.distribute(loader, "predict"), return_predictions=False)
    return writer.gather_all_predictions().outputs


def compare(what, model, loader, ours=lambda *job: reloader.predict(*job).outputs, rounds=5, **row):
    ways = {OURS: ours, "Lightning": peers.with_lightning, "Accelerate": peers.with_accelerate, FLOOR: peers.bare_loop}
    if row.get("interface") != "Trainer":
        ways["by hand"] = peers.by_hand
    logits = {}

    def run(name):
        logits[name] = (ways[name](model, loader) or {}).get("logits")

    times = race({name: functools.partial(run, name) for name in ways}, rounds, before=touch_free_memory)
    for name in ways.keys() - {FLOOR}:
        torch.testing.assert_close(logits[OURS], logits[name], atol=1e-3, rtol=1e-3)
    return Row(what, times, over_floor=0.1, **row)


def rows():
    torch.manual_seed(0)
    x, model = torch.randn(200_000, 32), Mlp()

    def loader(count, batch, **options):
        return DataLoader(OneByOne(x[:count]), batch_size=batch, **options)

    tensors = DataLoader(TensorDataset(x), batch_size=128)
    yield compare("`predict`, 200,000 samples, MLP, B = 128, `TensorDataset`", model, tensors)
    yield compare("The same from a dataset read sample by sample", model, loader(200_000, 128))
    yield compare("The same with 2 workers, 50,000 samples", model, loader(50_000, 128, num_workers=2))
    yield compare("`predict`, 5,000 samples, B = 1", model, loader(5000, 1))
    yield compare("`predict`, 200,000 samples, B = 4,096", model, loader(200_000, 4096), rounds=3)
    yield compare("`predict`, 100 samples, B = 32", model, loader(100, 32), rounds=9)
    for name, count, extra in [
        ("image-sized outputs", 1000, lambda logits: {"mask": logits[:, :1, None].repeat(1, 224, 224)}),
        ("strings", 100_000, lambda logits: {"name": [f"class {n}" for n in logits.argmax(1).tolist()]}),
        ("ragged outputs", 10_000, lambda logits: {"kept": [row[row > 0] for row in logits]}),
    ]:
        yield compare(f"`predict`, {count:,} samples, {name}", Mlp(extra), loader(count, 64))
    yield compare("`OrderedPredictionWriter`, 200,000 samples", model, tensors, with_writer, interface="Trainer")
    yield Row("`Trainer.fit`, an epoch of 100,000 samples", _fitting(x[:100_000]), interface="Trainer")
    yield from _scaling(model)


def _fitting(x):
    class Trained(peers.Module):
        def training_step(self, batch):
            return self.model.training_step(batch) + 0 * self.needed_by_ddp.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(loader, **options):
        peers.trainer(max_epochs=1, **options).fit(Trained(Mlp()), loader)

    loader = DataLoader(TensorDataset(x), batch_size=128, shuffle=True)
    ready = list(reloader.distribute(loader, "train"))
    return race(
        {
            OURS: lambda: fit(reloader.distribute(loader, "train")),
            "Lightning": lambda: fit(loader),
            FLOOR: lambda: fit(iter(ready)),
        }
    )


def _scaling(model):
    jobs = {n: DataLoader(TensorDataset(torch.randn(n, 32)), 128) for n in (200_000, 2_000_000)}
    small, large = race({n: lambda n=n: reloader.predict(model, jobs[n]) for n in jobs}, 3).values()
    yield Row("`predict`'s time at ten times the samples", {OURS: large / small}, "times", at_most=11)
    masks = Mlp(lambda logits: {"mask": logits[:, :1, None].repeat(1, 224, 224)})
    images = DataLoader(TensorDataset(torch.randn(2000, 32)), 16)
    yield from _peak("narrow rows, `dst=0`", model, jobs[2_000_000], dst=0)
    yield from _peak("narrow rows", model, jobs[2_000_000])
    yield from _peak("images", masks, images)
    yield from _peak("images, `sort_by`", masks, images, sort_by=torch.rand(2000))
    yield from _peak("images, one rank", masks, reloader.distribute(images, "predict", rank=0, world_size=1))


def _peak(what, model, loader, **options):
    results = []
    peak = extra_memory(lambda: results.append(reloader.predict(model, loader, **options)))
    if not dist.get_rank():
        size = sum(column.nbytes for column in (*results[0].outputs.values(), results[0].indices)) / 2**20
        yield Row(f"Peak memory over the result's size, {what}", {OURS: peak / size}, "times", at_most=1.3)
