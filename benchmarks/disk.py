"""Predictions on disk, beside a plain `torch.save`, on one rank."""

import os
import pathlib
import shutil
import tempfile
from unittest import mock

import datasets
import torch
from torch.utils.data import DataLoader, TensorDataset

import reloader
from benchmarks.measure import FLOOR, OURS, Row, drain, extra_memory, race
from reloader._outputs import collector

BYTES = 2 << 30


def stored(folder, count, is_sorted):
    """Seconds a row for each use of a directory with a part for every 4,096 rows."""
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(count, 64, generator=generator)), 256)
    costs = torch.rand(count, generator=generator).numpy() if is_sorted else None
    picks = torch.randint(count, (200, 2), generator=generator).tolist()
    out = pathlib.Path(folder, f"{count} {is_sorted}")

    def resume():
        with mock.patch.object(collector, "_PART_BYTES", 1 << 20):
            reloader.predict(lambda batch: batch[0], loader, sort_by=costs, out=out, resume=True)

    def unfinish():
        (out / "manifest.json").unlink()

    resume()
    result = reloader.load_predictions(out)
    reading = race({OURS: lambda: drain(result)}, 3)[OURS]
    picking = race({OURS: lambda: drain(result[pair].outputs for pair in picks)}, 3)[OURS]
    resuming = race({OURS: resume}, 3, before=unfinish)[OURS]
    return {"Iterating": reading / count, "Random access": picking / 400, "Resuming": resuming / count}


def scaling(folder):
    for is_sorted in (False, True):
        small, large = (stored(folder, count, is_sorted) for count in (40_960, 409_600))
        for use in small:
            what = f"{use} on disk{' after `sort_by`' * is_sorted}, a row, with 100 parts beside 10"
            yield Row(what, {OURS: large[use], FLOOR: small[use]}, over_floor=0.25)


def rows():
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        out = pathlib.Path(folder, "out")

        def empty():
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            os.sync()

        for count in (1 << 19, 10 << 19):
            width = BYTES // 4 // count
            block, loader = torch.randn(1024, width), DataLoader(TensorDataset(torch.arange(count)), 1024)

            def write(block=block, loader=loader):
                reloader.predict(lambda batch: block[: len(batch[0])], loader, out=out)

            def read():
                result = reloader.load_predictions(out)
                drain(result[start : start + 4096].outputs for start in range(0, len(result), 4096))

            whole = torch.randn(count, width)

            def save(whole=whole):
                torch.save(whole, out / "whole.pt")

            name = f"2 GiB in {count:,} rows"
            yield Row(f"Writing {name}", race({"torch.save": save, OURS: write}, 5, before=empty, pick=min), times=0.5)
            empty()
            yield Row(f"Writing {name}", {OURS: extra_memory(write)}, "MiB", at_most=512)
            yield Row(f"Reading {name} in order", {OURS: extra_memory(read)}, "MiB", at_most=512)

        result = reloader.predict(lambda batch: batch[0], DataLoader(TensorDataset(torch.randn(100_000, 384)), 1024))
        columns, path = {"index": result.indices.numpy(), "output": result.outputs.numpy()}, f"{folder}/rows.parquet"
        contestants = {
            OURS: lambda: result.to_parquet(path),
            "datasets": lambda: datasets.Dataset.from_dict(columns).to_parquet(path),
        }
        yield Row("`to_parquet` of 100,000 embeddings", race(contestants, 3))
        yield from scaling(folder)
