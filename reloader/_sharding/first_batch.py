"""The fingerprint of the data in a loader state: recording it from an epoch's first samples, and checking it on resume.

Recording loads nothing, so `state_dict` cannot disturb a dataset, even one that ignores its indices and reads a file
sequentially.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import Subset

from reloader._errors import ReloaderValueError
from reloader._loaders import Key, attributes, has_method, indices_of, is_batch, marks, owned, with_method
from reloader._sharding.samples import OTHER_SUBSET, Fingerprint, SampleProbe, SampleRequest
from reloader._sharding.state import GO_ON_REGARDLESS, START_OVER
from reloader._sharding.summaries import Summary, is_relabeled, summarize

MAX_RECORDED_SAMPLES = 4
# One sample alone may have met a rare augmentation, so it takes this many to show that the data differ.
_MIN_DIFFERENT_SAMPLES = 2
# Of a larger array only this many elements are summarized, since every epoch pays for it.
_MAX_ELEMENTS = 1 << 14


class _Observation(NamedTuple):
    """What was seen of one batch, in the process that loaded it."""

    samples: list[Summary]
    has_read_position: bool


class FirstBatchCheck:
    """Records one epoch's fingerprint, and compares the dataset with that of a restored state.

    Args:
        probe: Reads the dataset where this epoch does.
        stored: The fingerprint in a state that was restored for this epoch.
        is_data_unchanged: Returns False if the sampler has changed the dataset, so that samples are not comparable.
        needs_random_access: Whether the job could not work with a dataset that only reads forward.
    """

    def __init__(
        self,
        probe: SampleProbe,
        stored: Fingerprint | None,
        is_data_unchanged: Callable[[], bool],
        needs_random_access: bool,
    ) -> None:
        self._probe = probe
        self._stored = stored
        self._is_data_unchanged = is_data_unchanged
        self._needs_random_access = needs_random_access
        self._difference: str | None = None
        # Whether `before_batch` is still to be called. Batches of one sample take a second batch.
        self.is_recording = True
        self._batches: list[dict[str, Any]] = []
        self._delivered_count = 0
        # Of the dataset in this process, without what loading the first batch has changed.
        self._snapshot: set[str] = set()
        self._is_changed_by_loading = False
        self._subset_hashes: list[str] | None = None

    def before_batch(self, key: Key, seed: int | None) -> Key:
        """Arrange to record the samples of `key`, and first compare a restored state's. Returns the key to load.

        Args:
            key: This rank's next key.
            seed: What the global generators are seeded with for that batch, or None if they are not.
        """
        probe = self._probe.for_keys_like(key)
        if not self._batches:
            if self._stored is not None and self._is_data_unchanged():
                self._difference = _find_difference(probe, self._stored)
            self._snapshot = _snapshot_dataset(probe.dataset)
        if not probe.has_integer_keys:
            self.is_recording = False
            return key
        batched = probe.loader.batch_sampler is not None
        indices = indices_of(key, batched)
        self.is_recording = not self._batches and not (batched and len(indices) >= _MIN_DIFFERENT_SAMPLES)
        if batched and not _loads_whole_batches(probe.dataset):
            indices = indices[:MAX_RECORDED_SAMPLES]
        recorded_key = indices if batched or is_batch(key) else indices[0]
        self._batches.append({"key": recorded_key, "batched": batched, "seed": seed})
        return probe.access.observe_batch(key, len(self._batches) - 1, functools.partial(_begin_observation, batched))

    def after_batch(self) -> None:
        """Raise if the restored state was saved on other data. Call it before each batch is delivered."""
        if not self._delivered_count:
            snapshot = _snapshot_dataset(self._probe.dataset)
            self._is_changed_by_loading = snapshot != self._snapshot
            self._snapshot &= snapshot
        self._delivered_count += 1
        if self._difference is not None:
            raise ReloaderValueError(
                f"This state was saved on other data: {self._difference}. So samples would be repeated and lost. Sort "
                f"lists of files, and seed every shuffle and split. {START_OVER} {GO_ON_REGARDLESS}"
            )

    @property
    def allows_extra_loads(self) -> bool:
        """False if the dataset may only read forward, so that an extra load would make it skip samples."""
        observation = self._probe.access.observations.get(0)
        return self._needs_random_access or observation is None or not observation.has_read_position

    def get_fingerprint(self) -> Fingerprint:
        """Return the fingerprint for a state. It has no "batches" if a resumed run could not reload them."""
        if self._subset_hashes is None:
            self._subset_hashes = self._probe.hash_subsets()
        observations = self._probe.access.observations
        batches = []
        if self.allows_extra_loads and not self._is_changed_by_user():
            delivered = enumerate(self._batches[: self._delivered_count])
            batches = [batch | {"samples": observations[n].samples} for n, batch in delivered if n in observations]
        return {"splits": self._subset_hashes, "batches": batches}

    def _is_changed_by_user(self) -> bool:
        snapshot = _snapshot_dataset(self._probe.dataset)
        if self._is_changed_by_loading:  # as by a cache, which goes on growing
            return not self._snapshot <= snapshot
        return self._snapshot != snapshot


def _snapshot_dataset(dataset: Any) -> set[str]:
    return set(map(repr, marks(dataset)))


def _loads_whole_batches(dataset: Any) -> bool:
    """Whether a sample can depend on the later ones in its batch, as by padding in `__getitems__`."""
    return any(type(part).__getitems__ is not Subset.__getitems__ for part in with_method("__getitems__", [dataset]))


def _begin_observation(batched: bool, dataset: Any) -> Callable[[Any], _Observation]:
    """Runs where a batch is about to be loaded. Returns the function that gets its samples."""
    integers_before = _list_integers(owned([dataset]))

    def observe(data: Any) -> _Observation:
        parts = owned([dataset])
        holds_stream = any(isinstance(part, Iterator) or has_method(part, "seek") for part in parts)
        return _Observation(_summarize_samples(batched, data), holds_stream or _list_integers(parts) != integers_before)

    return observe


def _list_integers(objects: list[Any]) -> list[int]:
    return [value for obj in objects for value in attributes(obj).values() if type(value) is int]


def _summarize_samples(batched: bool, data: Any) -> list[Summary]:
    """Summarize the first samples in what torch passes to `collate_fn`. It never raises, or the batch would fail."""
    samples = data[:MAX_RECORDED_SAMPLES] if batched and isinstance(data, list) else [data]
    try:
        return [summarize(sample, _MAX_ELEMENTS) for sample in samples]
    except Exception:
        return []


def _reload_samples(key: Key, batched: bool, dataset: Any) -> list[Summary]:
    if not batched:
        return _summarize_samples(batched, dataset[key])
    if getattr(dataset, "__getitems__", None):
        return _summarize_samples(batched, dataset.__getitems__(key))
    return _summarize_samples(batched, [dataset[index] for index in key])


def _find_difference(probe: SampleProbe, stored: Fingerprint) -> str | None:
    if "batches" not in stored:  # state formats 2 to 4 hold the fingerprint that ranks compare
        return probe.difference(stored)
    if stored["splits"] != probe.hash_subsets():
        return OTHER_SUBSET
    batches = stored["batches"]

    def reload(attempt: int) -> list[Summary]:
        requests = [
            SampleRequest(
                functools.partial(_reload_samples, batch["key"], batch["batched"]),
                seed=attempt if batch["seed"] is None else batch["seed"],
                seeds_user_rngs=False,
            )
            for batch in batches
        ]
        results = zip(batches, probe.run_requests(requests, attempt))
        return [sample for batch, samples in results for sample in samples or [{}] * len(batch["samples"])]

    keys = [key for batch in batches for key in (batch["key"] if batch["batched"] else [batch["key"]])]
    expected = [sample for batch in batches for sample in batch["samples"]]
    samples = reload(0)
    # These samples have been trained on, so the user may have updated their pseudo-labels or weights since.
    if is_relabeled(samples, expected):
        return None
    return probe.confirm_difference(keys, expected, samples, reload, _MIN_DIFFERENT_SAMPLES)
