"""Accelerate's usual script, with only the line changed that prepares the loader."""

import pytest
import torch
from torch.utils.data import DataLoader

from reloader import ReloaderError, Shards, distribute, predict
from tests import simgpu
from tests.ranks.harness import TIMEOUT
from tests.support import Counting, import_library, on_ranks, outcomes, raises_on_all, seed_all

accelerate = import_library("accelerate")
prepare = import_library("reloader.accelerate").prepare

N = 23
KINDS = {
    "indexed": lambda: (DataLoader(range(N), 2, shuffle=True), {}),
    "single": lambda: (DataLoader(range(N), 1), {}),
    "stream": lambda: (DataLoader(Counting(0, N), 2), {"presharded": False}),
    "shards": lambda: (DataLoader(Shards([range(15), range(15, N)]), 2), {}),
}


def new_accelerator(**options):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    return accelerate.Accelerator(**{"cpu": True, **options})


def new_model():
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1).double()
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


def loss_of(model, batch, dropout=0.0):
    inputs = batch.double()[:, None] / N
    return (torch.dropout(model(inputs), dropout, True) - inputs.square()).square().mean()


def script(kind, weighs=False, dropout=0.0, save_at=None, resume=False):
    accelerator = new_accelerator(gradient_accumulation_steps=3)
    model, optimizer = accelerator.prepare(*new_model())
    loader, options = KINDS[kind]()
    loader = prepare(accelerator, loader, "train", **options)
    seed_all(accelerator.process_index + 10 * resume)
    if resume:
        accelerator.load_state("saved")
        loader = accelerator.skip_first_batches(loader, 4)
    windows, steps = [[]], 0
    for _ in range(loader.state_dict()["epoch"], 2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch, dropout) * (loader.loss_weight if weighs else 1))
                optimizer.step()
                optimizer.zero_grad()
            windows[-1] += accelerator.gather_for_metrics(batch).tolist()
            windows += [[]] * accelerator.sync_gradients
            steps += 1
            if steps == save_at:
                accelerator.save_state("saved")
                accelerator.wait_for_everyone()
    return [each.item() for each in model.parameters()], windows[:-1]


@pytest.mark.parametrize(("world", "weighs"), [(1, False), (2, True), (3, False)])
@pytest.mark.parametrize("kind", KINDS)
def test_training_equals_one_process_that_takes_each_window_as_a_batch(kind, world, weighs):
    weights, windows = on_ranks(world, lambda _: script(kind, weighs), timeout=TIMEOUT)[0]
    assert sorted(number for window in windows for number in window) == sorted([*range(N)] * 2)
    model, optimizer = new_model()
    for window in windows:
        loss_of(model, torch.tensor(window)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert weights == pytest.approx([each.item() for each in model.parameters()], abs=1e-12)


@pytest.mark.parametrize("kind", ["indexed", "shards"])
@pytest.mark.parametrize(("save_at", "dropout"), [(3, 0.5), (4, 0), (6, 0.5), (9, 0.5)])
def test_a_saved_state_resumes_to_the_same_weights(kind, save_at, dropout):
    def main(rank):
        whole, _ = script(kind, dropout=dropout, save_at=save_at)
        assert script(kind, dropout=dropout, resume=True)[0] == whole

    on_ranks(2, main, timeout=TIMEOUT)


@pytest.mark.parametrize("kind", KINDS)
def test_gather_for_metrics_gives_each_sample_once_in_any_form(kind):
    def main(rank):
        accelerator = new_accelerator()
        loader, options = KINDS[kind]()
        numbers, names, losses = [], [], []
        for batch in prepare(accelerator, loader, "validate", **options):
            first, more = accelerator.gather_for_metrics((batch, {"twice": 2 * batch}))
            assert (2 * first).tolist() == more["twice"].tolist()
            numbers += first.tolist()
            names += accelerator.gather_for_metrics([str(n) for n in batch.tolist()])
            losses += accelerator.gather_for_metrics(torch.ones(()).repeat(loader.batch_size)).tolist()
        assert names == list(map(str, numbers)) and len(losses) == N
        assert accelerator.gather_for_metrics(torch.tensor([rank])).tolist() == [0, 1, 2]
        return numbers

    for numbers in on_ranks(3, main, timeout=TIMEOUT):
        assert (numbers if kind in ("single", "stream") else sorted(numbers)) == list(range(N))


@pytest.mark.parametrize("kind", ["indexed", "stream", "shards"])
def test_the_usual_mean_of_an_evaluations_losses_has_no_repeats(kind):
    def main(rank):
        accelerator, losses = new_accelerator(), []
        loader, options = KINDS[kind]()
        for batch in prepare(accelerator, DataLoader(loader.dataset, 4), "validate", **options):
            losses.append(accelerator.gather_for_metrics(batch.double().square().mean().repeat(4)))
        return torch.cat(losses).mean().item()

    assert on_ranks(3, main, timeout=TIMEOUT) == [pytest.approx(sum(n * n for n in range(N)) / N)] * 3


@pytest.mark.parametrize(("mode", "pad"), [("train", None), ("validate", None), ("validate", "samples")])
def test_gather_takes_batches_of_unequal_size(mode, pad):
    def main(rank):
        accelerator, numbers = new_accelerator(), []
        loader = prepare(accelerator, DataLoader(range(N), 4), mode, pad=pad)
        for batch in loader:
            found = accelerator.gather({"rows": batch[:, None], "real": loader.sample_mask, "rank": torch.tensor(rank)})
            assert found["rank"].tolist() == [0, 1]
            numbers += found["rows"][found["real"], 0].tolist()
        return sorted(numbers)

    assert on_ranks(2, main, timeout=TIMEOUT) == [list(range(N))] * 2


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_the_function_skip_first_batches_is_refused_and_the_method_works(kind):
    def main(rank):
        accelerator = new_accelerator()
        plain, options = KINDS[kind]()
        loader = prepare(accelerator, plain, "train", **options)
        assert loader.dataset is plain.dataset
        batches = iter(loader)
        first = [*next(batches).tolist(), *next(batches).tolist()]
        accelerator.save_state("saved")
        accelerator.load_state("saved")
        with pytest.raises(ReloaderError, match=r"accelerator\.skip_first_batches"):
            accelerate.skip_first_batches(loader, 2)
        return sorted(first + torch.cat(list(accelerator.skip_first_batches(loader, 2))).tolist())

    assert on_ranks(1, main) == [list(range(N))]


def test_rank_0_may_look_alone():
    def main(rank):
        accelerator = new_accelerator(gradient_accumulation_steps=2)
        loader = prepare(accelerator, KINDS["shards"]()[0], "train", count=len)
        if not rank:
            next(iter(loader))
        accelerator.wait_for_everyone()
        assert not accelerator.gradient_state.in_dataloader
        return sorted(n for batch in loader for n in accelerator.gather_for_metrics(batch).tolist())

    assert on_ranks(2, main, timeout=TIMEOUT) == [list(range(N))] * 2


def test_batches_go_to_the_device_in_every_kind_of_pass():
    def main(rank):
        simgpu.install()
        accelerator = new_accelerator()
        accelerator.state.device = torch.device("gpu:0")
        loader = prepare(accelerator, DataLoader([{"x": n} for n in range(4)]), "train")
        batches = [*loader, next(loader.cycle()), *(batch for window in loader.windows(2) for batch in window)]
        return {str(batch["x"].device) for batch in batches}

    assert on_ranks(1, main) == [{"gpu:0"}]


def test_what_cannot_work_is_named(monkeypatch):
    def main(rank):
        accelerator = new_accelerator()
        with pytest.raises(ReloaderError, match="sharded this loader already"):
            prepare(accelerator, accelerator.prepare(DataLoader(range(4))), "train")
        loader = prepare(accelerator, DataLoader(range(4)), "train")
        with pytest.raises(ReloaderError, match="load_state"):
            accelerator.skip_first_batches(loader, 2)
        del accelerator.step
        with pytest.raises(ReloaderError, match=r"lacks step.*Accelerate 1\."):
            prepare(accelerator, DataLoader(range(4)), "train")

    on_ranks(1, main)


def test_predict_on_a_loader_that_accelerate_has_prepared_gives_each_row_once_or_is_refused():
    def main(rank, data, **options):
        loader = new_accelerator().prepare(DataLoader(data, 2))
        return predict(lambda batch: batch, distribute(loader, "predict", **options)).outputs.tolist()

    for result in outcomes(2, lambda rank: main(rank, range(9)), timeout=TIMEOUT):
        assert result == list(range(9)) or "presharded=True" in str(result)
    assert on_ranks(2, lambda rank: main(rank, range(9), presharded=True), timeout=TIMEOUT) == [list(range(9))] * 2
    raises_on_all(2, lambda rank: main(rank, Counting(0, 9), presharded=True), "as it was before", timeout=TIMEOUT)


def test_gathering_objects_keeps_them_whole_in_an_uneven_round():
    def main(rank):
        accelerator, records, names = new_accelerator(), [], []
        for numbers, texts in prepare(accelerator, DataLoader([(n, str(n)) for n in range(7)], 2), "validate"):
            records += accelerator.gather_for_metrics([{"id": n} for n in numbers], use_gather_object=True)
            names += accelerator.gather_for_metrics(texts, use_gather_object=True)
        return [record["id"].item() for record in records], names

    assert on_ranks(2, main, timeout=TIMEOUT) == [(list(range(7)), list("0123456"))] * 2


def test_skipping_no_batch_after_an_epochs_last_starts_the_next_epoch():
    def main(rank):
        accelerator = new_accelerator()
        loader = prepare(accelerator, DataLoader(range(4)), "train")
        for _ in loader:
            state = loader.state_dict()
        loader.load_state_dict(state)
        return len(list(accelerator.skip_first_batches(loader, 0)))

    assert on_ranks(1, main) == [4]


def test_zipped_loaders_sync_at_the_end_and_a_window_that_is_taken_ahead_is_refused():
    def main(rank):
        accelerator, syncs = new_accelerator(gradient_accumulation_steps=2), []
        model = accelerator.prepare(new_model()[0])
        short, long = (prepare(accelerator, DataLoader(range(size)), "train") for size in (3, 9))
        for _ in zip(short, long):
            with accelerator.accumulate(model):
                syncs.append(accelerator.sync_gradients)
        assert syncs == [False, True, True]
        batches = iter(long)
        with pytest.raises(ReloaderError, match="windows"):
            for batch in [next(batches), next(batches)]:
                accelerator.backward(loss_of(model, batch))

    on_ranks(1, main)
