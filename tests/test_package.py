import concurrent.futures
import os

import reloader
from tests.support import ROOT, free_port, run


def test_importing_the_package_imports_no_optional_library():
    listing = "print([name for name in ('pytorch_lightning', 'lightning', 'pyarrow') if name in sys.modules])"
    without, control = run(
        "-c", f"import sys, reloader; {listing}; import reloader.lightning; {listing}"
    ).stdout.splitlines()
    assert without == "[]" and "pytorch_lightning" in control


def test_importing_the_package_and_sharding_paths_give_no_warning():
    code = "list(reloader.distribute(torch.utils.data.DataLoader(reloader.Shards(['a/1', 'a/2'], list)), 'train'))"
    script = f"import torch, warnings; warnings.simplefilter('error'); import reloader; {code}"
    assert run("-c", script).stderr == ""


def test_every_error_is_ours_and_a_built_in_one():
    errors = [
        getattr(reloader, name) for name in reloader.__all__ if name.endswith("Error") and name != "ReloaderError"
    ]
    assert errors
    for error in errors:
        assert issubclass(error, reloader.ReloaderError)
        assert error.__bases__[1].__name__ == error.__name__.removeprefix("Reloader")


def test_two_nodes_need_no_shared_folder(tmp_path):
    def node(rank):
        folder = tmp_path / str(rank)
        folder.mkdir()
        launcher = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}", f"--master-port={port}"]
        environment = {**os.environ, "TMPDIR": str(folder)}
        return run(*launcher, ROOT / "tests/scripts/two_hosts.py", cwd=folder, env=environment, timeout=120).stdout

    port = free_port()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert all("Rank 1 does not see" in printed for printed in pool.map(node, range(2)))
