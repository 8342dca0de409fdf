import collections
import pathlib
import runpy

import pytest

from reloader import DistributedLoader
from tests.ranks.harness import die
from tests.support import ROOT, on_ranks, outcomes, run

EXAMPLE = ROOT / "examples/pretrain_shards.py"


@pytest.fixture
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture
def files():
    paths = [f"part-{number}.txt" for number in range(6)]
    for path, lines in zip(paths, [150, 0, 20, 200, 90, 40]):
        pathlib.Path(path).write_bytes("".join(f"Line {n} of {path} says café.\n" for n in range(lines)).encode())
    return paths


def test_packing_makes_each_token_a_target_once(example, files):
    targets = [token for row in example["read_and_pack"](files[2]) for token in row[1:].tolist()]
    text = bytes(ord("\n") if token == example["END"] else token for token in targets if token != example["FILL"])
    assert sorted(text.splitlines()) == sorted(pathlib.Path(files[2]).read_bytes().splitlines())


@pytest.mark.fork_workers  # `runpy` gives functions that no worker can import
def test_training_that_is_killed_goes_on_with_any_number_of_ranks(example, files):
    def job(path, kill_at=None, workers=0):
        seen = []
        iterate = DistributedLoader.__iter__

        def watched(loader):
            for batch in iterate(loader):
                if len(seen) == kill_at:
                    die()
                seen.append([] if loader.is_padding else list(map(tuple, batch.tolist())))
                yield batch

        DistributedLoader.__iter__ = watched
        return [weights.tolist() for weights in example["train"](path, files, 2, workers).parameters()], seen

    def rows(results, start=0):
        return collections.Counter(row for _, seen in results for batch in seen[start:] for row in batch)

    whole = on_ranks(2, lambda _: job("whole.pt"))
    saved_at = len(whole[0][1]) // 2 + 10  # 10 steps into the second epoch
    assert isinstance(outcomes(2, lambda _: job("killed.pt", kill_at=saved_at + 3))[0], ChildProcessError)
    checkpoint = pathlib.Path("killed.pt").read_bytes()
    for world, workers in [(2, 0), (3, 0), (1, 2)]:
        pathlib.Path("killed.pt").write_bytes(checkpoint)
        resumed = on_ranks(world, lambda _, workers=workers: job("killed.pt", workers=workers))
        assert rows(resumed) == rows(whole, saved_at)
        assert world != 2 or resumed[0][0] == whole[0][0]


def test_a_run_under_torchrun_goes_on_under_python(files, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    first = run(EXAMPLE, "checkpoint.pt", *files, "--epochs=2", "--workers=1", processes=2).stdout
    second = run(EXAMPLE, "checkpoint.pt", *files, "--epochs=3").stdout
    assert "Done" in first and "Done" in second and "epoch 0" not in second
    losses = [float(line.split()[-1]) for line in (first + second).splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 2
