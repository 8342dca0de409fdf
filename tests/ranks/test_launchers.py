"""Who the ranks are: the launcher's variables, process groups and device meshes."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from reloader import (
    all_reduce,
    auto_add_worker_init_fn,
    distribute,
    gather,
    has_len_all_ranks,
    predict,
    sync_ddp,
)
from tests.ranks.harness import TIMEOUT, assert_each_once, assert_refused, error_of, refusals, train
from tests.support import Noisy, batches, flat, on_ranks, outcomes, seed_all

TORCHRUN_VARIABLES = ["RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"]


def sbatch(tasks):
    """What the batch script itself sees, in an allocation for several tasks."""
    return {
        "SLURM_JOB_ID": 4242,
        "SLURM_JOB_NAME": "job",
        "SLURM_JOB_NODELIST": "127.0.0.1",
        "SLURM_NNODES": 1,
        "SLURM_NODEID": 0,
        "SLURM_NTASKS": tasks,
        "SLURM_NPROCS": tasks,
        "SLURM_TASKS_PER_NODE": tasks,
        "SLURM_PROCID": 0,
        "SLURM_LOCALID": 0,
    }


def srun(rank, world):
    return sbatch(world) | {
        "SLURM_STEP_ID": 0,
        "SLURM_STEPID": 0,
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_STEP_NUM_TASKS": world,
        "SLURM_STEP_TASKS_PER_NODE": world,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank,
    }


def open_mpi(rank, world):
    return {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": world,
        "OMPI_COMM_WORLD_LOCAL_RANK": rank,
        "OMPI_COMM_WORLD_LOCAL_SIZE": world,
    }


def mpich(rank, world):
    return {"PMI_RANK": rank, "PMI_SIZE": world, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": world}


def open_mpi_inside_sbatch(rank, world):
    return sbatch(world) | open_mpi(rank, world)


def set_variables(variables):
    os.environ.update({name: str(value) for name, value in variables.items()})


def launch_with(variables):
    """Replace torchrun's variables in this rank. MASTER_ADDR and MASTER_PORT stay, as a job script exports them."""
    for name in TORCHRUN_VARIABLES:
        del os.environ[name]
    set_variables(variables)


def without_a_group(function, world=2):
    return on_ranks(world, function, group=False, timeout=TIMEOUT)


def shuffled(**options):
    return distribute(DataLoader(range(24), batch_size=2, shuffle=True), "train", **options)


def rows_that_this_rank_predicts(**options):
    computed = []

    def model(batch):
        computed.extend(batch.tolist())
        return batch * 2

    result = predict(model, DataLoader(range(24), batch_size=2), **options)
    assert result.outputs.tolist() == list(range(0, 48, 2))
    return set(computed)


def assert_the_work_was_shared(results):
    first, second = results
    assert first | second == set(range(24))
    assert len(first) == len(second) == 12


@pytest.mark.parametrize("launcher", [srun, open_mpi, mpich, open_mpi_inside_sbatch])
class TestOtherLaunchers:
    def test_predict_starts_the_group(self, launcher):
        def main(rank):
            launch_with(launcher(rank, 2))
            computed = rows_that_this_rank_predicts()
            assert dist.get_rank() == rank
            return computed

        assert_the_work_was_shared(without_a_group(main))

    def test_predict_without_an_address_works_or_asks_for_one(self, launcher):
        def main(rank):
            launch_with(launcher(rank, 2))
            del os.environ["MASTER_ADDR"]
            return rows_that_this_rank_predicts()

        results = outcomes(2, main, group=False, timeout=TIMEOUT)
        if isinstance(results[0], set):
            assert_the_work_was_shared(results)
        else:
            assert all("MASTER_ADDR" in message for message in assert_refused(results))

    def test_iterating_is_refused_until_the_group_is_started(self, launcher):
        def main(rank):
            launch_with(launcher(rank, 2))
            loader = shuffled()
            assert "init_process_group" in error_of(batches, loader)
            dist.init_process_group("gloo", rank=rank, world_size=2)
            return train(loader)

        assert_each_once(without_a_group(main), range(24))

    def test_an_explicit_rank_needs_no_group(self, launcher):
        def main(rank):
            launch_with(launcher(rank, 2))
            return train(shuffled(rank=rank, world_size=2))

        assert_each_once(without_a_group(main), range(24))

    def test_the_workers_of_ranks_that_are_seeded_alike_draw_differently(self, launcher):
        def main(rank):
            launch_with(launcher(rank, 2))
            seed_all(0)
            loader = DataLoader(Noisy(2), num_workers=1)
            auto_add_worker_init_fn(loader)
            return flat([batch[:, 1:].tolist() for batch in loader])

        first, second = without_a_group(main)
        assert set(first).isdisjoint(second)


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param(sbatch(4), id="python inside sbatch"),
        pytest.param(srun(0, 1), id="srun with one task"),
        pytest.param(srun(0, 1) | {"SLURM_NTASKS": 4}, id="a step of one task in a larger job"),
        pytest.param(open_mpi(0, 1), id="mpirun with one process"),
    ],
)
def test_a_lone_process_is_one_rank(variables):
    def main(rank):
        launch_with(variables)
        assert sorted(flat(batches(shuffled()))) == list(range(24))
        assert rows_that_this_rank_predicts() == set(range(24))
        assert not dist.is_initialized()

    without_a_group(main, world=1)


@pytest.mark.parametrize("tasks", [1, 4])
def test_torchrun_inside_srun_decides_who_the_ranks_are(tasks):
    def main(rank):
        set_variables(srun(0, tasks))
        return rows_that_this_rank_predicts()

    assert_the_work_was_shared(without_a_group(main))


class TestGroups:
    @staticmethod
    def mesh():
        """Ranks 0 and 2 share the data, and so do ranks 1 and 3."""
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))

    def test_a_mesh_deals_the_same_batches_to_the_parts_of_one_model(self):
        results = on_ranks(4, lambda rank: train(shuffled(group=self.mesh()["data"])), timeout=TIMEOUT)
        assert results[0] == results[1]
        assert results[2] == results[3]
        assert_each_once([results[0], results[2]], range(24))

    def test_every_call_takes_a_mesh(self):
        def main(rank):
            data = self.mesh()["data"]
            members = [rank % 2, rank % 2 + 2]
            assert gather([rank], group=data) == members
            assert all_reduce(rank, group=data) == sum(members)
            assert sync_ddp(group=data)(torch.tensor)(rank) == sum(members)
            assert has_len_all_ranks(DataLoader(range(4)), group=data)
            return rows_that_this_rank_predicts(group=data)

        results = on_ranks(4, main, timeout=TIMEOUT)
        assert_the_work_was_shared([results[0], results[2]])

    @pytest.mark.parametrize(
        "call",
        [
            pytest.param(lambda mesh: train(shuffled(group=mesh)), id="distribute"),
            pytest.param(lambda mesh: gather([1], group=mesh), id="gather"),
        ],
    )
    def test_a_mesh_of_two_dimensions_is_refused(self, call):
        def main(rank):
            call(init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "model")))

        for message in refusals(2, main):
            assert "mesh" in message.lower()

    def test_a_group_works_while_the_other_ranks_are_elsewhere(self):
        def main(rank):
            pair = dist.new_group([1, 2])
            epochs = None
            if rank != 0:
                assert gather([rank], group=pair) == [1, 2]
                epochs = train(shuffled(group=pair))
            assert gather([rank]) == [0, 1, 2]
            return epochs

        assert_each_once(on_ranks(3, main, timeout=TIMEOUT)[1:], range(24))

    def test_the_user_makes_more_groups_after_some_ranks_have_talked(self):
        def main(rank):
            first_pair = dist.new_group([0, 1])
            if rank in (0, 1):
                assert all_reduce(1, group=first_pair) == 2
            second_pair = dist.new_group([1, 2])
            if rank in (1, 2):
                assert all_reduce(rank, group=second_pair) == 3
            total = torch.ones(1)
            dist.all_reduce(total, group=dist.new_group([0, 1, 2]))
            assert total.item() == 3
            assert all_reduce(1) == 3

        on_ranks(3, main, timeout=TIMEOUT)
