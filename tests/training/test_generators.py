"""Generators that datasets, transforms and collators own, and loaders that are read in a background thread."""

import concurrent.futures
import copy
import functools
import multiprocessing
import queue
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from reloader import ReloaderError, ReloaderWarning, Shards, auto_add_worker_init_fn, distribute
from tests.support import batches, flat, import_library, on_ranks, plain, raises_on_all, seed_all
from tests.training.loaders import KINDS, make

N = 16
IMAGE = np.linspace(0.2, 0.8, 8 * 8 * 3, dtype=np.float32).reshape(8, 8, 3)


class Augmented:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return N

    def __getitem__(self, index):
        return {"id": index, "draw": float(self.transform(IMAGE.copy()).sum())}


def albumentations():
    library = import_library("albumentations")
    compose = library.Compose([library.OneOf([library.GaussNoise(p=1), library.RandomGamma(p=1)], p=1)], seed=1)
    return Augmented(functools.partial(apply_to_image, compose)), None


def apply_to_image(transform, image):
    return transform(image=image)["image"]


def monai():
    library = import_library("monai.transforms")
    return Augmented(library.Compose([library.RandGaussianNoise(prob=1)]).set_random_state(1)), None


def lone_monai():
    """Its generator belongs to its class."""
    return Augmented(import_library("monai.transforms").RandGaussianNoise(prob=1)), None


def torchvision():
    library = import_library("torchvision.transforms.v2")
    return Augmented(library.Compose([library.ToImage(), library.GaussianNoise()])), None


@functools.cache
def tokenizer():
    return import_library("transformers").AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")


def hugging_face():
    """Its generator is made at the first call."""
    masker = import_library("transformers").DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.5, seed=1)
    return range(N), functools.partial(collate_masked, masker)


def collate_masked(masker, samples):
    labels = masker([{"input_ids": list(range(2000, 2050))} for _ in samples])["labels"]
    return {"id": torch.tensor(samples), "draw": ((labels > 0) * 2 ** torch.arange(50)).sum(1)}


class Noise:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, image):
        if isinstance(self.generator, torch.Generator):
            return torch.rand(1, dtype=torch.float64, generator=self.generator)
        return np.array(self.generator.random())


class Lazy(Augmented):
    def __init__(self):
        self.rng = None

    def transform(self, image):
        self.rng = self.rng or np.random.default_rng(0)
        return np.array(self.rng.random())


def noise(generator):
    return lambda: (Augmented(functools.partial(Noise(copy.deepcopy(generator)))), None)


OWNERS = {
    "albumentations": albumentations,
    "monai": monai,
    "lone monai": lone_monai,
    "torchvision": torchvision,
    "hugging face": hugging_face,
    "torch": lambda: (Augmented(Noise(torch.Generator().manual_seed(0))), None),
    "python": noise(random.Random(0)),
    "numpy": noise(np.random.RandomState(0)),
    "unseeded": lambda: (Augmented(Noise(np.random.default_rng())), None),
    "lazy": lambda: (Lazy(), None),
}


def loader_of(owner, kind="indexed", workers=0):
    data, collate = OWNERS[owner]()
    return make(kind, data, 2, workers=workers, collate_fn=collate, seed=3)


def real_batches(loader):
    return [plain(batch) for batch in loader if not loader.is_padding]


def draws(epochs):
    return flat([[batch["draw"] for batch in epoch] for epoch in epochs])


def check(owner, kind, workers):
    """Returns each rank's three epochs."""

    def main(rank):
        multiprocessing.current_process().name = "MainProcess"  # as under torchrun, which Hugging Face's collator needs
        loader = loader_of(owner, kind, workers)
        epochs = [real_batches(loader), []]
        for step, batch in enumerate(loader):
            epochs[1] += [] if loader.is_padding else [plain(batch)]
            if step == 1:
                state = loader.state_dict()
        epochs.append(real_batches(loader))
        (restored := loader_of(owner, kind, workers)).load_state_dict(state)
        assert [real_batches(restored), real_batches(restored)] == [epochs[1][2:], epochs[2]]
        return epochs

    OWNERS[owner]()  # imports its library once, before the ranks fork
    shares = on_ranks(2, main)
    assert len(set(draws(shares[0] + shares[1]))) == 3 * N
    return shares


@pytest.mark.parametrize("owner", OWNERS)
def test_draws_are_distinct_resume_and_are_the_same_for_any_workers(owner):
    assert check(owner, "indexed", 0) == check(owner, "indexed", 2)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("indexed", "foreign")])
@pytest.mark.parametrize(("owner", "workers"), [("albumentations", 2), ("monai", 0), ("hugging face", 2)])
def test_that_holds_for_every_kind_of_loader(owner, kind, workers):
    check(owner, kind, workers)


@pytest.mark.parametrize("options", [{"persistent_workers": True}, {"multiprocessing_context": "spawn"}], ids=str)
def test_other_workers_draw_the_same(options):
    def epochs(**settings):
        loader = distribute(DataLoader(OWNERS["python"]()[0], 4, **settings), "train", seed=1)
        return [batches(loader) for _ in range(1 + ("multiprocessing_context" not in options))]

    assert epochs(num_workers=1, **options) == epochs()


class Paired:
    """The image's transform draws once more, after the draw that the two must share."""

    def __init__(self):
        self.image, self.mask, self.other = random.Random(5), random.Random(5), random.Random(6)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.image.random(), self.mask.random(), self.other.random(), self.image.random()


@pytest.mark.parametrize("workers", [0, 2])
def test_generators_that_were_seeded_alike_stay_in_step(workers):
    data = Paired()
    rows = [row for _ in range(3) for row in batches(distribute(DataLoader(data, num_workers=workers), "train"))]
    assert all(image == mask != other for image, mask, other, _ in rows)
    assert len({row[0][0] for row in rows}) == 12
    assert data.image.random() == random.Random(5).random()


def test_evaluation_leaves_them_alone():
    assert batches(distribute(DataLoader(Paired()), "validate")) == batches(DataLoader(Paired()))


@pytest.mark.fork_workers
def test_a_generator_that_orders_a_stream_stays_alike_in_its_workers():
    class ShuffleThenSlice(IterableDataset):
        generator = random.Random(0)

        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return iter(self.generator.sample(range(N), N)[worker.id :: worker.num_workers])

    loader = DataLoader(ShuffleThenSlice(), 2, num_workers=2)
    assert sorted(flat(batches(distribute(loader, "train")))) == list(range(N))
    auto_add_worker_init_fn(loader)
    assert sorted(flat(batches(loader))) == list(range(N))


@pytest.mark.fork_workers
def test_a_streams_own_generator_repeats_in_workers_as_in_a_plain_loader_but_not_in_shards():
    class Reader:
        def __init__(self):
            self.generator = random.Random(0)

        def __call__(self, shard):
            return (self.generator.random() for _ in shard)

    class Stream(IterableDataset):
        def __init__(self):
            self.generator = random.Random(0)

        def __iter__(self):
            return (self.generator.random() for _ in range(4))

    stream = DataLoader(Stream(), 2, num_workers=2)
    with pytest.warns(ReloaderWarning, match="give the same batches"):
        assert batches(distribute(stream, "train")) == batches(stream)
    shards = DataLoader(Shards([range(4)] * 2, Reader()), 2, num_workers=2)
    assert len(set(flat(batches(distribute(shards, "train"))))) == 8


@pytest.mark.parametrize("owner", ["albumentations", "monai", "hugging face", "numpy"])
def test_auto_add_worker_init_fn_seeds_them_for_each_worker_and_epoch(owner):
    data, collate = OWNERS[owner]()
    auto_add_worker_init_fn(loader := DataLoader(data, 2, num_workers=2, collate_fn=collate))
    assert len(set(draws([batches(loader) for _ in range(3)]))) == 3 * N


def prefetched(loader):
    def fill():
        for batch in loader:
            waiting.put(batch)
        waiting.put(None)

    waiting = queue.Queue(2)
    threading.Thread(target=fill, daemon=True).start()
    return iter(functools.partial(waiting.get, timeout=20), None)


class Slow:
    def __len__(self):
        return 120

    def __getitem__(self, index):
        threading.Event().wait(0.0003)
        return {"id": index}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_prefetch_thread_leaves_dropout_repeatable(kind, workers):
    def draw():
        threading.Event().wait(0.0001)
        return torch.rand(()).item(), np.random.rand(), random.random()

    loader = make(kind, Slow(), 2, workers=workers)
    seed_all(1)
    ids, drawn = zip(
        *[(batch["id"].tolist(), [draw() for _ in range(4)]) for _ in range(2) for batch in prefetched(loader)]
    )
    assert sorted(flat(list(ids))) == sorted([*range(120)] * 2)
    seed_all(1)
    if kind == "foreign":  # torch's own iterator draws a seed at each start
        drawn = [[each[1:] for each in step] for step in drawn]
        assert drawn == [[draw()[1:] for _ in range(4)] for _ in ids]
    else:
        assert list(drawn) == [[draw() for _ in range(4)] for _ in ids]


def test_in_a_prefetch_thread_ranks_agree_on_a_samplers_order_and_workers_are_seeded():
    class Shuffling:
        def __iter__(self):
            return iter(torch.randperm(N).tolist())

    def main(rank):
        data = Augmented(lambda image: torch.rand(1))
        loaders = [distribute(DataLoader(data, 2, sampler=Shuffling(), num_workers=1), "train", seed=1) for _ in "ab"]
        assert batches(prefetched(loaders[0])) == batches(loaders[1])

    on_ranks(2, main)


class ShuffledBy(IterableDataset):
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return iter((self.generator or random).sample(range(N), N))


def in_a_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(20)


def dealt(generator):
    return distribute(DataLoader(ShuffledBy(generator), 2), "train", presharded=False)


def test_in_a_thread_a_stream_that_shuffles_by_the_global_generators_is_refused_on_all_ranks():
    def main(rank):
        loader = dealt(None)
        in_a_thread(lambda: batches(loader))

    raises_on_all(2, main, "seed a generator of its own", timeout=30)


def test_in_a_thread_a_stream_with_a_seeded_generator_of_its_own_is_dealt():
    shares = on_ranks(2, lambda rank: in_a_thread(functools.partial(batches, dealt(random.Random(0)))), timeout=30)
    assert sorted(flat(shares)) == list(range(N))


def test_in_a_thread_a_stream_resumes_only_with_a_generator_of_its_own():
    def check_resumes(original, restored):
        steps = iter(original)
        in_a_thread(lambda: [next(steps), next(steps)])
        restored.load_state_dict(original.state_dict())
        assert in_a_thread(lambda: batches(restored)) == in_a_thread(lambda: batches(steps))

    check_resumes(dealt(random.Random(0)), dealt(random.Random(0)))
    with pytest.raises(ReloaderError, match="another order"):
        check_resumes(dealt(None), dealt(None))
