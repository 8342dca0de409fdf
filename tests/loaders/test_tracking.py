import itertools
import pickle

import pytest

from reloader import IndexBatchSamplerWrapper, ReloaderError


class Refilling:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        batch = [0]
        for batch[0] in itertools.count(self.epoch):
            yield batch


def test_it_follows_an_endless_sampler_that_reuses_its_list():
    tracked = IndexBatchSamplerWrapper(Refilling())
    for epoch in (0, 5):
        tracked.set_epoch(epoch)
        list(itertools.islice(tracked, 2))
        assert tracked.seen_batch_indices == [[epoch], [epoch + 1]]
    assert pickle.loads(pickle.dumps(tracked)).epoch == 5


def test_it_has_a_length_only_if_the_sampler_has():
    assert len(IndexBatchSamplerWrapper([[1], [2]])) == 2
    with pytest.raises(TypeError):
        len(IndexBatchSamplerWrapper(Refilling()))
    with pytest.raises(ReloaderError, match="not iterable"):
        IndexBatchSamplerWrapper(3)
