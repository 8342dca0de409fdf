"""Run the benchmarks and print their table. Each group runs in processes of its own, with one thread each."""

import argparse
import dataclasses
import importlib
import json
import logging
import multiprocessing
import os
import pathlib
import subprocess
import sys
import tempfile
import warnings

import torch.distributed as dist

from benchmarks import report
from benchmarks.measure import Row

GROUPS = {
    "rebuild": 1,
    "sharding": 1,
    "workers": 1,
    "disk": 1,
    "collecting": 2,
    "predicting": 2,
    "models": 2,
    "verifying": 2,
    "streams": 2,
    "training": 2,
    "frameworks": 2,
    "sizes": 2,
}
DOCS = pathlib.Path(__file__).parent.parent / "docs"


def measure(group, path):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    multiprocessing.set_forkserver_preload([f"benchmarks.{group}"])  # as Python does with a user's script
    if GROUPS[group] > 1:
        dist.init_process_group("gloo")
    rows = []
    for row in importlib.import_module(f"benchmarks.{group}").rows():
        row.interface = "torchrun" if GROUPS[group] > 1 and row.interface == "direct" else row.interface
        rows.append(dataclasses.asdict(row))
        if not int(os.environ.get("RANK", 0)):
            print(report.line(row), flush=True)
            pathlib.Path(path).write_text(json.dumps(rows))


def launch(group):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={GROUPS[group]}"]
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"], "1")
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, *torchrun * (GROUPS[group] > 1), "-m", "benchmarks", group, "--into", file.name]
        subprocess.run(command, check=True, env=os.environ | threads | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})
        return [Row(**row) for row in json.load(file)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--save", action="store_true", help="replace these groups' rows and the chart in docs/")
    parser.add_argument("--into", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not set(arguments.groups) <= GROUPS.keys():
        parser.error(f"the groups are {', '.join(GROUPS)}")
    if arguments.into:
        return measure(arguments.groups[0], arguments.into)
    print(report.HEADER, flush=True)
    measured = {group: launch(group) for group in arguments.groups or GROUPS}
    if arguments.save:
        report.save(measured.values(), DOCS, keep_other_rows=measured.keys() != GROUPS.keys())


main()
