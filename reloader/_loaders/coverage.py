"""Counting a pass's samples in predict mode, since a last batch can be dropped under any name."""

import dataclasses

from reloader._errors import ReloaderValueError
from reloader._loaders.objects import ARRAYS, CONTAINERS, attributes, is_a, length


@dataclasses.dataclass(frozen=True)
class Coverage:
    """The samples that a batch sampler of the user's own should hand on: its sampler's, or else the dataset's."""

    batch_sampler: object
    sampler: object
    dataset: object
    # False where its keys may turn out to be single samples.
    batched: bool

    def require(self, keys: int, samples: int) -> None:
        """Raise if a whole pass, of `samples` in `keys` batches, has left some out."""
        expected = self._expected(keys, samples)
        if expected is not None and samples < expected:
            raise ReloaderValueError(
                f"The loader's {type(self.batch_sampler).__name__} gives {samples} of {expected} samples, so the "
                "others would have no prediction. Turn off what drops them, such as a drop_last setting. If they are "
                "meant to be left out, pass its batches as a list: DataLoader(dataset, batch_sampler=list(batches)). "
                "If it holds one rank's share, use distribute(loader, 'predict', presharded=True)."
            )

    def _expected(self, keys: int, samples: int) -> int | None:
        if keys == samples and not self.batched:
            return None
        inner = length(self.sampler)
        only_hands_on_batches = inner == keys and keys != samples
        if self.sampler is not None and not only_hands_on_batches:
            return inner
        if self._was_given(samples):
            return None
        return length(self.dataset)

    def _was_given(self, samples: int) -> bool:
        """Whether it holds just that many indices, as for one split of the dataset."""
        values = [*attributes(self.batch_sampler).values(), *attributes(self.sampler).values()]
        return any(is_a(value, (*CONTAINERS, *ARRAYS, range)) and length(value) == samples for value in values)
