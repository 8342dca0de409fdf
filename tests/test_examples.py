import os
import runpy
import signal

import pytest
import torch

from reloader import DistributedLoader, load_predictions
from tests.support import ROOT, flat, import_library, on_ranks, outcomes, run

EXAMPLES = ROOT / "examples"


def test_the_digits_equal_their_one_process_result_under_torchrun():
    process = run(EXAMPLES / "digits.py", processes=2)
    assert "Warning" not in process.stderr
    printed = process.stdout
    assert "1797 digits through a DigitLoader, world size 2" in printed and "Every row equals" in printed


def test_text_is_embedded_alike_under_python_and_torchrun(tmp_path):
    import_library("transformers")
    lines = [*(ROOT / "examples/digits.py").read_text().splitlines()[:70], "café\tau lait, 001", "word " * 600]
    (tmp_path / "lines.txt").write_bytes("\ufeff".encode() + "\r\n".join(lines).encode())
    run(EXAMPLES / "embed_text.py", "lines.txt", "one")
    run(EXAMPLES / "embed_text.py", "lines.txt", "two", processes=2)
    one, two = load_predictions("one"), load_predictions("two")
    assert one["text"] == two["text"] == lines
    model = runpy.run_path(str(EXAMPLES / "embed_text.py"))["Embedder"]().requires_grad_(False)
    each_alone = torch.cat([model([line])["embedding"] for line in lines])
    torch.testing.assert_close([one["embedding"], two["embedding"]], [each_alone] * 2, atol=1e-5, rtol=0)


@pytest.mark.parametrize("world", [2, 3])
def test_training_that_is_killed_goes_on_where_it_was_saved(world):
    import_library("sklearn.datasets")
    train = runpy.run_path(str(EXAMPLES / "train_resumable.py"))["train"]

    def job(path, kill_at=None):
        seen = []
        iterate = DistributedLoader.__iter__

        def watched(loader):
            for batch in iterate(loader):
                if len(seen) == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                seen.append(loader.batch_indices)
                yield batch

        DistributedLoader.__iter__ = watched
        return [weights.tolist() for weights in train(path, epochs=2).parameters()], seen

    (weights, first), (_, second) = on_ranks(2, lambda _: job("whole.pt"))
    # An epoch has 29 steps, so the last checkpoint before step 44 is 10 steps into the second.
    assert isinstance(outcomes(2, lambda _: job("killed.pt", kill_at=44))[0], ChildProcessError)
    resumed = on_ranks(world, lambda _: job("killed.pt"))
    assert sorted(flat([first[29:39], second[29:39], *(seen for _, seen in resumed)])) == list(range(1797))
    assert world == 3 or resumed[0][0] == weights
