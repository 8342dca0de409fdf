"""Accelerators, on a simulated GPU with NCCL's rules, and tensors that are spread over a mesh."""

import concurrent.futures
import dataclasses
import types

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.distributed.tensor as dtensor
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

from reloader import ReloaderError, all_reduce, distribute, gather, has_len_all_ranks, predict, tensor_metric
from reloader.lightning import OrderedPredictionWriter
from tests import simgpu
from tests.gpu.fixtures import SOURCES, make_sample
from tests.gpu.pinning import assert_pinned_fields, record_epochs
from tests.ranks.harness import TIMEOUT, assert_each_once, assert_refused, describe, error_of, train
from tests.support import batches, flat, on_ranks, outcomes

MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Setup:
    """How a user's script starts its process group."""

    backend: str = "strict"
    set_device: bool = False
    device_id: bool = False

    def start(self, device):
        if self.set_device:
            torch.gpu.set_device(device)
        simgpu.start_group(self.backend, device_id=device if self.device_id else None)


WITH_SET_DEVICE = Setup(set_device=True)
SETUPS = {
    "set_device": WITH_SET_DEVICE,
    "no set_device": Setup(),
    "device_id": Setup(device_id=True),
    "gloo beside it": Setup(backend="cpu:gloo,gpu:strict"),
}
every_setup = pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)


def on_gpus(function, setup=WITH_SET_DEVICE, **hardware):
    """What `function(rank, device)` returns on two ranks. Neither may touch a GPU other than its own."""

    def main(rank):
        simgpu.install(**hardware)
        device = torch.device("gpu", rank)
        setup.start(device)
        result = function(rank, device)
        assert simgpu.usage.devices <= {rank}, f"memory was allocated on the GPUs {simgpu.usage.devices}"
        return result

    return on_ranks(2, main, group=False, timeout=TIMEOUT)


def in_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def synchronize_gradients(device):
    """The collective that DDP adds to each step."""
    dist.all_reduce(torch.ones(1, device=device))


def doubler(device):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, 2.0)
    return model.to(device)


def column(rows):
    return DataLoader(torch.arange(float(rows))[:, None], batch_size=2)


def assert_doubled(result, rows):
    assert result.outputs.device.type == "cpu"
    assert result.indices.device.type == "cpu"
    assert result.indices.tolist() == list(range(rows))
    assert result.outputs[:, 0].tolist() == [2.0 * row for row in range(rows)]


def uneven_share(rank):
    """Three batches on rank 0 and one on rank 1."""
    return DataLoader([range(6), range(6, 8)][rank], batch_size=2)


class TestTheSimulation:
    def test_torch_finds_the_device_and_its_backend(self):
        def main(rank):
            simgpu.install()
            assert torch.accelerator.current_accelerator().type == "gpu"
            assert torch.get_device_module("gpu") is torch.gpu
            assert dist.get_default_backend_for_device("gpu") == "strict"
            assert not torch.gpu.is_initialized()
            torch.gpu.set_device(3)
            assert torch.gpu.is_initialized()
            assert torch.accelerator.current_device_index() == 3
            assert torch.ones(1).to("gpu").device.index == 3
            assert torch.ones(1, device="gpu").device.index == 3
            assert in_thread(torch.gpu.current_device) == 0

        on_ranks(1, main, group=False, timeout=TIMEOUT)
        assert not hasattr(torch, "gpu")

    def test_each_gpu_draws_from_a_generator_of_its_own(self):
        def main(rank, device):
            def draw():
                return torch.rand(3, device=device).tolist(), torch.randperm(20, device=device).tolist()

            torch.manual_seed(1)
            cpu_state = torch.get_rng_state()
            gpu_state = torch.gpu.get_rng_state(device)
            first = draw()
            assert draw() != first
            assert torch.equal(torch.get_rng_state(), cpu_state)
            torch.gpu.set_rng_state(gpu_state, device)
            assert draw() == first
            torch.gpu.manual_seed(1)
            assert draw() == first

        on_gpus(main)

    def test_it_refuses_what_cuda_and_nccl_refuse(self):
        def main(rank):
            simgpu.install(capacity=MIB)
            simgpu.start_group()
            on_first_gpu = torch.ones(2, device="gpu:0")
            assert "numpy" in error_of(on_first_gpu.numpy, kind=TypeError)
            assert "same device" in error_of(torch.add, on_first_gpu, torch.ones(2), kind=RuntimeError)
            assert "out of memory" in error_of(on_first_gpu.new_empty, MIB, kind=torch.OutOfMemoryError)
            assert "device type cpu" in error_of(dist.all_reduce, torch.ones(2), kind=RuntimeError)
            assert "Duplicate GPU" in error_of(dist.all_reduce, on_first_gpu, kind=dist.DistBackendError)

        on_ranks(2, main, group=False, timeout=TIMEOUT)

    def test_device_id_binds_the_group_to_one_gpu(self):
        def main(rank, device):
            elsewhere = torch.ones(1, device="gpu:7")
            assert "constrained" in error_of(dist.all_reduce, elsewhere, kind=dist.DistBackendError)
            simgpu.usage.devices.remove(7)

        on_gpus(main, Setup(device_id=True))

    def test_it_counts_memory_and_blocking_copies(self):
        def main(rank, device):
            tensor = torch.zeros(MIB, dtype=torch.uint8).to(device, non_blocking=True)
            assert simgpu.usage.blocking_copies == 0
            tensor.cpu()
            assert simgpu.usage.blocking_copies == 1
            del tensor
            assert simgpu.usage.bytes == 0
            assert simgpu.usage.peak_bytes == MIB

        on_gpus(main)


@every_setup
class TestUnderNccl:
    def test_training_sees_each_sample_once(self, setup):
        def main(rank, device):
            loader = distribute(DataLoader(range(21), batch_size=4, shuffle=True), "train")
            epochs = []
            for _ in range(3):
                epochs.append([])
                for batch in loader:
                    synchronize_gradients(device)
                    epochs[-1].extend(batch.to(device).tolist())
            return epochs

        assert_each_once(on_gpus(main, setup), range(21))

    def test_presharded_training_takes_equal_steps(self, setup):
        def main(rank, device):
            loader = distribute(uneven_share(rank), "train", presharded=True)
            weights = []
            for _ in range(2):
                for _batch in loader:
                    synchronize_gradients(device)
                    weights.append(loader.loss_weight)
            return weights

        assert on_gpus(main, setup) == [[1, 2, 2] * 2, [1, 0, 0] * 2]

    @pytest.mark.parametrize("presharded", [False, True], ids=["dealt", "presharded"])
    def test_a_prefetch_thread_reads_while_the_main_thread_communicates(self, setup, presharded):
        def main(rank, device):
            source = uneven_share(rank) if presharded else DataLoader(range(8), batch_size=2, shuffle=True)
            loader = distribute(source, "train", presharded=presharded)

            def fetch(iterator):
                return next(iterator, None), loader.is_padding

            epochs = []
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                for _ in range(3):
                    epochs.append([])
                    iterator = thread.submit(iter, loader).result()
                    batch, is_padding = thread.submit(fetch, iterator).result()
                    while batch is not None:
                        upcoming = thread.submit(fetch, iterator)
                        synchronize_gradients(device)
                        if not is_padding:
                            epochs[-1].extend(batch.tolist())
                        batch, is_padding = upcoming.result()
            return epochs

        assert_each_once(on_gpus(main, setup), range(8))

    def test_predict_returns_rows_on_the_cpu(self, setup):
        def main(rank, device):
            assert_doubled(predict(doubler(device), column(7)), 7)
            assert_doubled(in_thread(lambda: predict(doubler(device), column(7))), 7)
            assert_doubled(predict(doubler(device), column(7), out="rows"), 7)
            on_last_rank = predict(doubler(device), column(7), dst=1)
            if rank == 1:
                assert_doubled(on_last_rank, 7)
            else:
                assert on_last_rank is None

        on_gpus(main, setup)

    @pytest.mark.parametrize("width", [2, MIB // 2], ids=["small", "large"])
    def test_gather_returns_each_tensor_on_its_device(self, setup, width):
        def main(rank, device):
            rows = torch.full((rank + 1, width), float(rank))
            result = gather({"cpu": rows, "gpu": rows.to(device), "int16": rows.short().to(device)})
            expected = torch.tensor([0.0, 1.0, 1.0])[:, None].expand(3, width)
            assert [tensor.device for tensor in result.values()] == [torch.device("cpu"), device, device]
            assert result["int16"].dtype is torch.int16
            for tensor in result.values():
                assert torch.equal(tensor.cpu().float(), expected)

        on_gpus(main, setup)

    @pytest.mark.parametrize("width", [2, MIB // 2], ids=["small", "large"])
    def test_all_reduce_returns_each_tensor_on_its_device(self, setup, width):
        def main(rank, device):
            values = torch.full((2, width), rank + 1.0)
            data = {"cpu": values, "gpu": values.to(device), "transposed": values.to(device).T, "number": rank + 1}
            for op, expected in [("sum", 3), ("sum", 3), ("mean", 1.5), ("max", 2)]:
                result = all_reduce(data, op)
                assert result.pop("number") == expected
                for name, tensor in result.items():
                    assert tensor.device == data[name].device
                    assert torch.equal(tensor.cpu(), torch.full(data[name].shape, float(expected)))
            assert torch.equal(data["gpu"].cpu(), values)

        on_gpus(main, setup)

    def test_messages_and_cpu_data_never_touch_a_gpu(self, setup):
        def main(rank, device):
            train(distribute(DataLoader(range(9), batch_size=2, shuffle=True), "train"))
            train(distribute(uneven_share(rank), "train", presharded=True))
            assert has_len_all_ranks(column(4))
            assert gather([rank]) == [0, 1]
            assert len(gather(torch.zeros(MIB))) == 2 * MIB
            assert all_reduce(rank + 1) == 3
            assert all_reduce(torch.ones(MIB)).min() == 2
            assert_doubled(predict(doubler("cpu"), column(7)), 7)
            assert not simgpu.usage.devices
            assert not simgpu.usage.collectives

        on_gpus(main, setup)


class TestGpuMemory:
    @pytest.mark.parametrize("dst", [None, 0])
    def test_32_mib_of_predictions_need_only_a_batch_on_the_gpu(self, dst):
        def widen(batch):
            return batch.expand(len(batch), MIB // 16).contiguous()

        def main(rank, device):
            result = predict(widen, column(128), device=device, dst=dst)
            if result is not None:
                assert result.outputs.nbytes == 32 * MIB
                assert result.outputs[:, -1].tolist() == list(range(128))
            return simgpu.usage.peak_bytes

        assert max(on_gpus(main)) < 4 * MIB

    def test_running_out_of_memory_on_one_rank_raises_on_all(self):
        def main(rank):
            simgpu.install(capacity=MIB)
            device = torch.device("gpu", rank)
            WITH_SET_DEVICE.start(device)

            def model(batch):
                if rank == 1 and batch.cpu().max() > 8:
                    torch.empty(MIB, device=device)
                return batch

            predict(model, column(16), device=device)

        bystander, culprit = outcomes(2, main, group=False, timeout=TIMEOUT)
        assert isinstance(culprit, torch.OutOfMemoryError), describe(culprit)
        assert "out of memory" in assert_refused([bystander])[0]


class TestWhenPredictStartsTheGroup:
    @staticmethod
    def devices_that_compute(model):
        devices = set()

        def step(model, batch):
            devices.add(batch.device.index)
            return model(batch)

        assert_doubled(predict(model, column(7), step=step), 7)
        return devices

    def test_a_model_on_the_local_gpu_stays_there_and_the_group_takes_gpu_tensors(self):
        def main(rank):
            simgpu.install()
            assert self.devices_that_compute(doubler(f"gpu:{rank}")) == {rank}
            total = torch.ones(1, device=f"gpu:{rank}")
            dist.all_reduce(total)
            assert total.item() == 2
            assert simgpu.usage.devices == {rank}

        on_ranks(2, main, group=False, timeout=TIMEOUT)

    def test_ranks_do_not_silently_share_the_first_gpu(self):
        def main(rank):
            simgpu.install()
            return self.devices_that_compute(doubler("gpu"))

        results = outcomes(2, main, group=False, timeout=TIMEOUT)
        if results != [{0}, {1}]:
            for message in assert_refused(results):
                assert "set_device" in message or "LOCAL_RANK" in message

    def test_each_task_may_see_one_gpu_only(self):
        def main(rank):
            simgpu.install(visible=[rank])
            return self.devices_that_compute(doubler("gpu"))

        assert on_ranks(2, main, group=False, timeout=TIMEOUT) == [{0}, {0}]

    @pytest.mark.parametrize("chosen", [(4, 5), (1, 0)], ids=["other GPUs", "swapped"])
    def test_the_users_own_set_device_stands(self, chosen):
        def main(rank):
            simgpu.install()
            torch.gpu.set_device(chosen[rank])
            assert self.devices_that_compute(doubler("gpu")) == {chosen[rank]}
            assert torch.gpu.current_device() == chosen[rank]
            assert simgpu.usage.devices == {chosen[rank]}

        on_ranks(2, main, group=False, timeout=TIMEOUT)

    def test_a_model_on_the_cpu_allocates_nothing_on_a_gpu(self):
        def main(rank):
            simgpu.install()
            assert_doubled(predict(doubler("cpu"), column(7)), 7)
            assert not simgpu.usage.devices

        on_ranks(2, main, group=False, timeout=TIMEOUT)


class ShuffledOnGpu(Sampler):
    def __init__(self, size, device):
        self.size = size
        self.device = device

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(torch.randperm(self.size, device=self.device).tolist())


class AugmentedOnGpu(Dataset):
    def __init__(self, device):
        self.device = device

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.rand(1, device=self.device).cpu()


class TestDrawsOnTheGpu:
    @staticmethod
    def seed_gpu(device, seed):
        """Put the GPU to use, as a model does, and leave its generator in a state of its own."""
        torch.zeros(1, device=device)
        torch.gpu.manual_seed_all(seed)

    @every_setup
    def test_a_sampler_gives_all_ranks_one_order_and_each_epoch_another(self, setup):
        def main(rank, device):
            self.seed_gpu(device, rank)
            return train(distribute(DataLoader(range(24), batch_size=4, sampler=ShuffledOnGpu(24, device)), "train"))

        results = on_gpus(main, setup)
        assert_each_once(results, range(24))
        assert results[0][0] != results[0][1]

    @every_setup
    def test_augmentation_follows_the_seed_and_never_repeats(self, setup):
        def main(rank, device):
            def draws(gpu_seed):
                self.seed_gpu(device, gpu_seed)
                loader = distribute(DataLoader(AugmentedOnGpu(device), batch_size=2), "train", seed=5)
                return flat([batches(loader), batches(loader)])

            first = draws(gpu_seed=1)
            assert draws(gpu_seed=2) == first
            return first

        assert len(set(flat(on_gpus(main, setup)))) == 32

    def test_augmentation_is_the_same_after_a_resume(self):
        def main(rank, device):
            def make():
                return distribute(DataLoader(AugmentedOnGpu(device), batch_size=2), "train", seed=5)

            self.seed_gpu(device, rank)
            loader = make()
            iterator = iter(loader)
            next(iterator)
            next(iterator)
            state = loader.state_dict()
            rest = batches(iterator)
            restored = make()
            restored.load_state_dict(state)
            assert batches(restored) == rest

        on_gpus(main)

    def test_the_users_random_state_is_left_alone(self):
        def main(rank, device):
            self.seed_gpu(device, rank)
            before = torch.gpu.get_rng_state(device)
            train(distribute(DataLoader(AugmentedOnGpu(device), batch_size=2), "train", seed=5))
            assert torch.equal(torch.gpu.get_rng_state(device), before)

        on_gpus(main)

    def test_an_unused_gpu_is_not_woken(self):
        def main(rank, device):
            train(distribute(DataLoader(range(9), batch_size=2, shuffle=True), "train"))
            assert not torch.gpu.is_initialized()

        on_gpus(main, Setup())


class TestUnusualDevices:
    @pytest.mark.parametrize("width", [2, MIB], ids=["small", "large"])
    def test_reducing_on_a_device_without_float64(self, width):
        def main(rank, device):
            floats = torch.full((width,), rank + 1.0).to(device)
            for result, expected in [
                (all_reduce(floats), 3),
                (all_reduce(floats, "mean"), 1.5),
                (all_reduce(floats, "mean", weight=1 + 2 * rank), 1.75),
                (all_reduce(floats, "mean", weight=torch.tensor(1 + 2 * rank).to(device)), 1.75),
                (all_reduce(floats.long(), "mean"), 1.5),
            ]:
                assert result.device == device
                assert result.cpu().unique().tolist() == [expected]

        on_gpus(main, has_float64=False)

    def test_metrics_and_predict_on_a_device_without_float64(self):
        @tensor_metric(reduce_op="mean")
        def scaled_sum(values, scale):
            return values.sum() * scale

        def main(rank, device):
            assert scaled_sum(torch.full((2,), rank + 1.0).to(device), 0.5).item() == 1.5
            assert_doubled(predict(doubler(device), column(7)), 7)

        on_gpus(main, has_float64=False)

    def test_training_with_the_gpu_as_default_device(self):
        def main(rank, device):
            torch.set_default_device(device)
            train(distribute(uneven_share(rank), "train", presharded=True))
            loader = distribute(DataLoader(range(21), batch_size=4, shuffle=True), "train")
            epochs = train(loader)
            loader.load_state_dict(loader.state_dict())
            return epochs + train(loader, epochs=1)

        assert_each_once(on_gpus(main), range(21))

    def test_collecting_with_the_gpu_as_default_device(self):
        def main(rank, device):
            torch.set_default_device(device)
            assert_doubled(predict(doubler(device), column(7)), 7)
            assert_doubled(predict(doubler(device), column(7), sort_by=range(7), out="rows"), 7)
            assert gather(torch.tensor([rank]), indices=[1 - rank]).tolist() == [1, 0]
            assert gather(torch.tensor([rank], device="cpu")).device.type == "cpu"
            assert all_reduce({"tensor": torch.ones(()), "number": 1}) == {"tensor": 2, "number": 2}
            assert all_reduce(torch.ones(MIB, device="cpu")).device.type == "cpu"

        on_gpus(main)

    def test_gather_takes_indices_on_the_gpu(self):
        def main(rank, device):
            indices = torch.tensor([3 - rank, 1 - rank]).to(device)
            return gather((indices * 10, [str(index) for index in indices.tolist()]), indices=indices)[1]

        assert on_gpus(main) == [["0", "1", "2", "3"]] * 2

    def test_predict_takes_costs_on_the_gpu(self):
        def main(rank, device):
            costs = torch.tensor([3, 1, 4, 1, 5, 9, 2]).to(device)
            assert_doubled(predict(doubler(device), column(7), sort_by=costs), 7)
            assert_doubled(predict(doubler(device), column(7), sort_by=lambda sample: sample.to(device).sum()), 7)

        on_gpus(main)

    def test_predictions_take_row_numbers_on_the_gpu(self):
        def main(rank, device):
            result = predict(doubler(device), column(7))
            assert result[torch.tensor([5, 1]).to(device)].outputs[:, 0].tolist() == [10, 2]

        on_gpus(main)

    def test_a_sampler_may_yield_indices_on_the_gpu(self):
        def main(rank, device):
            order = torch.tensor([6, 2, 4, 0, 5, 1, 3]).to(device)
            loader = DataLoader(column(7).dataset, batch_size=2, sampler=order)
            assert_doubled(predict(doubler(device), loader), 7)
            sharded = distribute(loader, "train")
            return [flat(batches(sharded)) for _ in range(2)]

        assert_each_once(on_gpus(main), range(7))

    @every_setup
    def test_each_field_of_borrowed_padding_lies_where_it_would_on_this_rank(self, setup):
        def main(rank, device):
            def collate(samples):
                return {"lengths": torch.tensor(samples), "tokens": torch.tensor(samples).to(device)}

            source = DataLoader(uneven_share(rank).dataset, batch_size=2, collate_fn=collate)
            loader = distribute(source, "train", presharded=True)
            padded = 0
            for batch in loader:
                assert batch["lengths"].device.type == "cpu"
                assert batch["tokens"].device == device
                padded += loader.is_padding
            return padded

        assert on_gpus(main, setup) == [0, 2]


class TestPinnedMemory:
    @pytest.mark.parametrize("num_workers", [0, 2])
    @pytest.mark.parametrize("source", SOURCES)
    def test_every_batch_is_pinned(self, source, num_workers):
        records_by_rank = on_gpus(lambda rank, device: record_epochs(source, num_workers, pin_memory=True))
        assert_pinned_fields(source, records_by_rank, expected_fields=set(make_sample(0)))

    def test_padding_pins_only_the_tensors_that_the_sender_pinned(self):
        def main(rank, device):
            def collate(samples):
                values = torch.tensor(samples)
                return types.SimpleNamespace(pinned=values.pin_memory(), pageable=values, on_gpu=values.to(device))

            source = DataLoader(uneven_share(rank).dataset, batch_size=2, collate_fn=collate)
            return [
                (batch.pinned.is_pinned(), batch.pageable.is_pinned(), batch.on_gpu.device == device)
                for batch in distribute(source, "train", presharded=True)
            ]

        assert on_gpus(main) == [[(True, False, True)] * 3] * 2


class TestTensorsOnAMesh:
    """Four ranks: two replicas of a model, each spread over two ranks."""

    @staticmethod
    def mesh():
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))

    def test_gather_takes_the_whole_value_of_a_dtensor(self):
        def main(rank):
            mesh = self.mesh()
            everything = torch.arange(16.0).reshape(4, 4)
            own_rows = everything.chunk(2)[mesh["data"].get_local_rank()]
            for placement in [dtensor.Replicate(), dtensor.Shard(0), dtensor.Shard(1)]:
                spread = dtensor.distribute_tensor(own_rows, mesh["model"], [placement])
                assert gather(spread, group=mesh["data"].get_group()).tolist() == everything.tolist()

        on_ranks(4, main, timeout=TIMEOUT)

    @pytest.mark.parametrize("use_local_output", [True, False], ids=["pending tensor", "DTensor"])
    def test_the_output_of_a_row_parallel_layer_is_collected(self, use_local_output):
        def main(rank):
            mesh = self.mesh()
            group = mesh["data"].get_group()
            torch.manual_seed(0)
            data = torch.randn(7, 4)
            model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 3))
            expected = model(data).detach()
            plan = {
                "0": parallel.ColwiseParallel(),
                "1": parallel.RowwiseParallel(use_local_output=use_local_output),
            }
            parallel.parallelize_module(model, mesh["model"], plan)

            result = predict(model, DataLoader(data, batch_size=2), group=group)
            assert type(result.outputs) is torch.Tensor
            torch.testing.assert_close(result.outputs, expected)

            own_rows = data.chunk(2)[mesh["data"].get_local_rank()]
            torch.testing.assert_close(gather(model(own_rows), group=group), expected)

        on_ranks(4, main, timeout=TIMEOUT)


class FirstOfTwoWithoutAGroup(SingleDeviceStrategy):
    """Like the XLA strategy, whose ranks talk without torch.distributed."""

    def __init__(self):
        super().__init__("cpu")
        self.world_size = 2


class Identity(pl.LightningModule):
    def forward(self, batch):
        return batch


@pytest.mark.parametrize("sharding", ["DistributedSampler", "distribute", "distribute with rank"])
def test_the_writer_refuses_a_trainer_on_several_devices_with_no_process_group(sharding):
    data = torch.arange(8.0)
    if sharding == "DistributedSampler":
        loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data, num_replicas=2, rank=0, shuffle=False))
    elif sharding == "distribute":
        loader = distribute(DataLoader(data, batch_size=2), "predict")
    else:
        loader = distribute(DataLoader(data, batch_size=2), "predict", rank=0, world_size=2)
    writer = OrderedPredictionWriter()
    trainer = pl.Trainer(
        strategy=FirstOfTwoWithoutAGroup(), callbacks=[writer], logger=False, enable_progress_bar=False
    )
    with pytest.raises(ReloaderError, match="process group"):
        trainer.predict(Identity(), loader)
