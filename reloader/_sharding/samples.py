"""Checks that an index means the same sample on another rank, or in an earlier run, by loading a few samples."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Subset, get_worker_info

from reloader._loaders import (
    DatasetAccess,
    Key,
    held_iterators,
    indices_of,
    is_batch,
    length,
    own_generators,
    preserved,
    seed_generator,
    set_worker_seed,
    with_method,
)
from reloader._random import RandomState, derive_seed, seed_globals
from reloader._sharding.orders import Listed
from reloader._sharding.summaries import GOLDEN_RATIO, Summary, differing, steady, summarize

# {"splits": a hash for each `Subset`, "indices": a few indices, "samples": a summary of each}
Fingerprint = dict[str, Any]
OTHER_SUBSET = "a Subset of the dataset has other indices"

_MAX_INDICES = 8
_MAX_SUBSETS = 64
# A sample that seems to differ is loaded this often, to see that it is not augmentation from a hidden generator.
_RELOAD_COUNT = 64


class SampleRequest(NamedTuple):
    """One load from a dataset."""

    # Loads from the dataset that it is given, and returns a summary of each sample. It must be picklable.
    load: Callable[[Any], list[Summary]]
    # For the global generators.
    seed: int
    # Whether the dataset's own generators are seeded from `seed` too.
    seeds_user_rngs: bool


@dataclasses.dataclass(frozen=True)
class SampleProbe:
    """Loads single samples where one epoch's batches are loaded, with every generator that it finds seeded equally."""

    loader: DataLoader[Any]
    dataset: Any
    access: DatasetAccess
    batch_size: int
    # Whether the dataset takes a list of indices where others take one.
    takes_lists: bool = False
    # Other keys, such as names, say by themselves which sample they mean.
    has_integer_keys: bool = True

    def for_keys_like(self, key: Key) -> "SampleProbe":
        """A probe that asks the dataset as the loader does with `key`."""
        indices = indices_of(key, self.loader.batch_sampler is not None)
        return dataclasses.replace(
            self,
            takes_lists=self.loader.batch_sampler is None and is_batch(key),
            has_integer_keys=bool(indices) and isinstance(indices[0], int),
        )

    def fingerprint(self) -> Fingerprint:
        """Of some samples all over the dataset. It loads one batch's worth."""
        repeats = 2 if self.batch_size >= 4 else 1
        indices = self._spread(min(max(self.batch_size // repeats, 2), _MAX_INDICES))
        loaded = self._load(indices * repeats)
        return {
            "splits": self.hash_subsets(),
            "indices": indices,
            "samples": [steady(loaded[number :: len(indices)]) for number in range(len(indices))],
            "repeats": repeats,
            "as lists": self.takes_lists,
        }

    def difference(self, theirs: Fingerprint, own: Fingerprint | None = None) -> str | None:
        """What shows that `theirs` is of other data, if anything. Only a suspicion costs more than one batch."""
        if theirs["as lists"] != self.takes_lists:
            return dataclasses.replace(self, takes_lists=theirs["as lists"]).difference(theirs)
        if theirs["splits"] != self.hash_subsets():
            return OTHER_SUBSET
        indices = theirs["indices"]
        samples = own["samples"] if own and own["indices"] == indices else self._load(indices)
        suspects = [entry for entry in zip(indices, theirs["samples"], samples) if differing(*entry[1:])][:2]
        if not suspects:
            return None
        indices, expected, samples = zip(*suspects)
        # What was loaded only once may have met a rare augmentation, so it takes two such samples.
        min_count = 1 if theirs["repeats"] > 1 else 2
        reload = functools.partial(self._load, indices, 0)
        return self.confirm_difference(indices, expected, samples, reload, min_count)

    def confirm_difference(
        self,
        keys: Sequence[Key],
        expected: Sequence[Summary],
        samples: Sequence[Summary],
        reload: Callable[[int], list[Summary]],
        min_count: int,
    ) -> str | None:
        """Describe a field that differs from `expected` however often it is loaded. Return None if there is none.

        Args:
            keys: The key of each sample.
            expected: Their summaries from another rank or run.
            samples: Their summaries from this dataset.
            reload: Loads them again. Its argument is the number of the attempt.
            min_count: How many of the samples must have such a field.
        """

        def list_fields() -> list[str]:
            paths = map(differing, expected, samples)
            return [f"dataset[{key}]{found[0]}" for key, found in zip(keys, paths) if found]

        if len(list_fields()) < min_count:
            return None
        # A field that is equal in all of a rank's samples, such as a process ID, does not identify a sample.
        others = self._load(self._spread(_MAX_INDICES))
        samples = [{path: sample[path] for other in others for path in differing(sample, other)} for sample in samples]
        for attempt in range(1, _RELOAD_COUNT + 1):
            samples = [steady(list(pair)) for pair in zip(samples, reload(attempt))]
            if len(list_fields()) < min_count:
                return None
        return f"{list_fields()[0]} has another value"

    def identity(self, rank: int) -> list[Summary] | None:
        """What ranks with the very same dataset share, whatever their random numbers. None if nothing would tell."""
        indices = self._spread(max(2, min(self.batch_size, _MAX_INDICES)))
        samples = self._load(indices, seed=rank + 1, attempt=rank)
        are_only_indices = samples == list(map(summarize, indices))
        if are_only_indices and not getattr(self.loader.collate_fn, "__module__", "").startswith("torch."):
            return None  # its `collate_fn` does the loading
        if not any(differing(samples[0], other) for other in samples[1:]):
            return None
        return samples

    def is_nondeterministic(self, indices: list[Key]) -> bool:
        """Whether samples differ between two loads under one seed, as by augmentation from the dataset's own RNG."""
        requests = [SampleRequest(self._make_load(index), seed=0, seeds_user_rngs=False) for index in indices]
        loaded = self.run_requests(requests * 2, attempt=0)
        return loaded[: len(indices)] != loaded[len(indices) :]

    def hash_subsets(self) -> list[str]:
        subsets = [each for each in with_method("__getitem__", [self.dataset]) if isinstance(each, Subset)]
        return [Listed(subset.indices).digest() for subset in subsets[:_MAX_SUBSETS]]

    def run_requests(self, requests: list[SampleRequest], attempt: int) -> list[list[Summary]]:
        """Return each request's summaries, or an empty list for one that fails or cannot run.

        Each `attempt` uses another worker and `get_worker_info().seed`, so that what depends on them shows as random.
        """
        results = None
        if requests:
            results = self.access.run(functools.partial(_run_requests, requests, attempt), worker_index=attempt)
        return results or [[] for _ in requests]

    def _spread(self, count: int) -> list[int]:
        size = length(self.dataset) or 0
        if not (size and self.has_integer_keys):
            return []
        indices = (int(size * ((number + 1) * GOLDEN_RATIO % 1)) for number in range(count))
        return list(dict.fromkeys(indices))

    def _make_load(self, index: Key) -> Callable[[Any], list[Summary]]:
        return functools.partial(_summarize_sample, index, self.takes_lists)

    def _load(self, indices: Sequence[int], seed: int = 0, attempt: int = 0) -> list[Summary]:
        seeds = [derive_seed("probe", seed, index) for index in indices]
        requests = [SampleRequest(self._make_load(index), each, True) for index, each in zip(indices, seeds)]
        return [summaries[0] if summaries else {} for summaries in self.run_requests(requests, attempt)]


def _run_requests(requests: list[SampleRequest], attempt: int, dataset: Any) -> list[list[Summary]] | None:
    """Runs where the dataset is read. It leaves all generators and the worker's seed as they were."""
    if held_iterators(dataset):  # loading a sample may consume one
        return None
    generators = own_generators([dataset])
    worker = get_worker_info()
    worker_seed = None if worker is None else worker.seed
    if worker_seed is not None:
        set_worker_seed(attempt)
    results: list[list[Summary]] = []
    with RandomState(), preserved(generators):
        for request in requests:
            seed_globals(request.seed)
            for generator in generators:
                seed = request.seed if request.seeds_user_rngs else derive_seed(attempt, len(results))
                seed_generator(generator, seed >> 32)
            try:
                results.append(request.load(dataset))
            except Exception:  # a sample that cannot be loaded is for the epoch to report, if it is in it
                results.append([])
    if worker_seed is not None:
        set_worker_seed(worker_seed)
    return results


def _summarize_sample(index: Key, takes_lists: bool, dataset: Any) -> list[Summary]:
    if takes_lists:
        return [summarize(dataset[[index]])]
    if getattr(dataset, "__getitems__", None):
        samples = dataset.__getitems__([index])
        return [summarize(samples[0] if isinstance(samples, list) else samples)]
    return [summarize(dataset[index])]
