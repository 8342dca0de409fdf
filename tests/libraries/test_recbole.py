"""RecBole's loaders iterate a list of positions, look the rows up in `collate_fn`, and show another `.dataset`."""

import numpy as np
import pytest

from reloader import ReloaderError, replace_dataloader_init_method, update_dataloader
from tests.libraries import checks
from tests.support import flat, import_library

recbole_config = import_library("recbole.config")
recbole_data = import_library("recbole.data")

USERS = 7
ITEMS = 9
ITEMS_OF_A_USER = 4


@pytest.fixture
def config(tmp_path, monkeypatch):
    rows = [f"{user}\t{(user + step) % ITEMS}" for user in range(USERS) for step in range(ITEMS_OF_A_USER)]
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny" / "tiny.inter").write_text("\n".join(["user_id:token\titem_id:token", *rows]))
    monkeypatch.setattr("sys.argv", ["recbole"])  # it reads settings from the command line
    for alias, kind in {"float_": np.float64, "complex_": np.complex128, "unicode_": np.str_}.items():
        monkeypatch.setattr(np, alias, kind, raising=False)  # it uses names that NumPy 2 has dropped
    settings = {
        "data_path": str(tmp_path),
        "use_gpu": False,
        "train_batch_size": 4,
        "eval_batch_size": 4 * (ITEMS + 1),  # four users, each against all items and the padding item
        "eval_args": {"split": {"LS": "valid_and_test"}, "order": "RO", "group_by": "user", "mode": "full"},
    }
    return recbole_config.Config(model="BPR", dataset="tiny", config_dict=settings)


@pytest.fixture
def prepared(config):
    return recbole_data.data_preparation(config, recbole_data.create_dataset(config))


def pairs(interaction):
    return (100 * interaction["user_id"] + interaction["item_id"]).tolist()


def users(batch):
    return batch[0]["user_id"].tolist()


class Case:
    """How to make a loader, how to read its batches, and its samples in the order of their indices."""

    def __init__(self, model_loader, ids, shuffle):
        self.model_loader = model_loader
        self.ids = ids
        self.shuffle = shuffle
        self.samples = flat(checks.read(self.build(shuffle=False), ids))

    def build(self, shuffle):
        model = self.model_loader
        return type(model)(model.config, model._dataset, model._sampler, shuffle=shuffle)

    def make(self):
        return self.build(self.shuffle)


@pytest.fixture(params=["training", "evaluation"])
def case(request, prepared):
    training, evaluation, _ = prepared
    if request.param == "training":
        return Case(training, pairs, shuffle=True)
    return Case(evaluation, users, shuffle=False)


def test_outside_the_block_its_stored_length_is_refused(case):
    with pytest.raises(ReloaderError, match=r"sample_size.*replace_dataloader_init_method"):
        update_dataloader(case.make(), [5, 0, 3])


def test_rebuilds_when_made_in_the_block(case):
    with replace_dataloader_init_method():
        loader = case.make()
    checks.check_rebuilds(loader, case.ids, case.samples)


def test_shards(case):
    checks.check_shards(case.make, case.samples, case.ids)


def test_shards_on_real_ranks(case):
    checks.check_shards_on_ranks(case.make, case.samples, case.ids)


def test_resumes(case):
    checks.check_resumes(case.make, case.ids)


def test_predicts(case):
    checks.check_predicts(case.make(), case.samples, case.ids)
