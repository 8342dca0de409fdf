"""`predict`, `gather` and `all_reduce` with CUDA tensors."""

import pytest
import torch
from torch.utils.data import DataLoader

from reloader import ReloaderError, all_reduce, gather, load_predictions, predict
from tests.gpu.fixtures import make_model, start_nccl

ROW_COUNT = 203
BATCH_SIZE = 4
FAILING_INDEX = 150


def make_features():
    return torch.randn(ROW_COUNT, 3, generator=torch.Generator().manual_seed(0))


def make_prediction_loader(**options):
    samples = [(index, row.clone()) for index, row in enumerate(make_features())]
    return DataLoader(samples, BATCH_SIZE, shuffle=True, **options)


def assert_outputs_equal_cpu_model(outputs):
    torch.testing.assert_close(outputs, make_model()(make_features()))


def run_slow_step(model, batch):
    """Delay the GPU, so that a missing stream synchronization would return memory that is not yet written."""
    _, features = batch
    assert features.is_cuda
    torch.cuda._sleep(2_000_000)
    return model(features)


def predict_in_memory():
    model = make_model(dropout=0.5).cuda()
    loaders = [make_prediction_loader(), make_prediction_loader(num_workers=2, pin_memory=True)]
    results = [predict(model, loader, step=run_slow_step) for loader in loaders]
    return [(result.indices, result.outputs) for result in results]


@pytest.mark.parametrize("world_size", [1, 2])
def test_predict_returns_ordered_rows_on_the_cpu(run_ranks, world_size):
    for results in run_ranks(predict_in_memory, world_size=world_size):
        for indices, outputs in results:
            assert indices.tolist() == list(range(ROW_COUNT))
            assert_outputs_equal_cpu_model(outputs)


def predict_to_disk(should_fail):
    """Returns the indices that this rank computed."""
    computed_indices = []

    def run_step(model, batch):
        indices = batch[0].tolist()
        if should_fail and FAILING_INDEX in indices:
            raise RuntimeError("injected failure")
        computed_indices.extend(indices)
        return run_slow_step(model, batch)

    def run_prediction():
        predict(make_model().cuda(), make_prediction_loader(), step=run_step, out="predictions", resume=True, seed=0)

    if should_fail:
        with pytest.raises((RuntimeError, ReloaderError), match="injected failure"):
            run_prediction()
    else:
        run_prediction()
    return computed_indices


@pytest.mark.parametrize("world_size", [1, 2])
def test_predict_on_disk_resumes_after_a_failure(run_ranks, world_size):
    before_failure = set().union(*run_ranks(predict_to_disk, True, world_size=world_size))
    after_failure = set().union(*run_ranks(predict_to_disk, False, world_size=world_size))
    assert len(before_failure) > 10 * BATCH_SIZE
    # Each rank may recompute one stored batch to verify it.
    assert len(before_failure & after_failure) <= world_size * BATCH_SIZE
    assert_outputs_equal_cpu_model(load_predictions("predictions")[:].outputs)


# Small tensors are reduced through the CPU, and large ones through NCCL.
WIDTHS = [2, 2**19]
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.int16]


def check_gather():
    rank = start_nccl()
    for width in WIDTHS:
        rows = torch.arange(3)[:, None].expand(3, width)
        indices = [[1], [2, 0]][rank]
        data = {str(dtype): rows[indices].to("cuda", dtype) for dtype in DTYPES} | {"cpu": rows[indices]}
        expected = {name: rows.to(tensor) for name, tensor in data.items()}
        torch.testing.assert_close(gather(data, indices=torch.tensor(indices).cuda()), expected, rtol=0, atol=0)
        assert gather(data["torch.int64"])[:, -1].tolist() == [1, 2, 0]


def test_gather_keeps_devices_and_dtypes(run_ranks):
    run_ranks(check_gather)


def check_all_reduce():
    rank = start_nccl()
    for width in WIDTHS:
        values = torch.full((2, width), rank + 1.0, device="cuda")
        data = {str(dtype): values.to(dtype) for dtype in DTYPES} | {"cpu": values.cpu(), "transposed": values.T}
        for operation, value in [("sum", 3), ("max", 2), ("min", 1)]:
            expected = {name: torch.full_like(tensor, value) for name, tensor in data.items()}
            torch.testing.assert_close(all_reduce(data, operation), expected, rtol=0, atol=0, check_dtype=False)
        torch.testing.assert_close(all_reduce(values, "mean"), torch.full_like(values, 1.5))
        weight = torch.tensor(1 + 2 * rank, device="cuda")
        torch.testing.assert_close(all_reduce(values, "mean", weight=weight), torch.full_like(values, 1.75))
        assert values.eq(rank + 1).all()


def test_all_reduce_keeps_devices_and_does_not_modify_its_input(run_ranks):
    run_ranks(check_all_reduce)
