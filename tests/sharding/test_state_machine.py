"""Looks, passes, breaks, `set_epoch`, copies and restores in any order, against a model that only counts batches."""

import copy
import dataclasses
import enum
import functools
import json
import pickle
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch.utils.data import DataLoader

from reloader import ReloaderError, distribute
from tests import zoo
from tests.sharding.samplers import ByEpoch, Uneven, Varying
from tests.support import Counting, Noisy, plain

STREAM_BATCHES = 6
KINDS = {
    "shuffled": lambda: DataLoader(Noisy(11), batch_size=2, shuffle=True),
    "sampler by epoch": lambda: DataLoader(Noisy(11), batch_size=2, sampler=ByEpoch(11)),
    "uneven batch sampler": lambda: DataLoader(Noisy(12), batch_sampler=Uneven(ByEpoch(12))),
    "length by epoch": lambda: DataLoader(Noisy(10), batch_sampler=Varying()),
    "stream": lambda: DataLoader(Counting(0, 2 * STREAM_BATCHES - 1, noisy=True), batch_size=2),
    "subclass": lambda: zoo.PostProcessing(Noisy(11), batch_size=2, shuffle=True),
}
WITHOUT_LENGTH = {"uneven batch sampler", "stream"}
# Pairs of a rank and a world size.
PLACEMENTS = [(0, 1), (0, 2), (1, 2), (3, 4), (5, 6)]


class Step(NamedTuple):
    """What an undisturbed loop sees at one batch."""

    batch: list
    facts: tuple
    state: dict


def facts_of(loader):
    return list(loader.batch_indices), loader.is_padding, loader.loss_weight


def state_of(loader):
    state = json.loads(json.dumps(loader.state_dict()))
    details = json.loads(state.pop("digest"))
    # Whether the pass was broken off shows in what a restored loader does.
    del details["left"]
    # Copying a loader reads no samples, so a copy lacks their fingerprint.
    del details["data"]
    # Which epoch follows, and the version that it takes to say so, show in what a restored loader does too.
    details.pop("next_epoch", None)
    del state["version"]
    return state | details


@dataclasses.dataclass(frozen=True)
class Job:
    kind: str
    rank: int
    world_size: int
    seed: int

    def new_loader(self):
        loader = KINDS[self.kind]()
        return distribute(loader, "train", rank=self.rank, world_size=self.world_size, seed=self.seed, presharded=False)

    @property
    def knows_its_last_batch(self):
        """A stream without a length sees its end only in a round that has too few batches."""
        return self.kind != "stream" or STREAM_BATCHES % self.world_size != 0


@functools.cache
def steps_of(job, epoch):
    """One epoch of a new loader that nothing disturbs."""
    loader = job.new_loader()
    loader.set_epoch(epoch)
    return [Step(plain(batch), facts_of(loader), state_of(loader)) for batch in loader]


class NoBatch(enum.Enum):
    ENDED = enum.auto()
    REFUSED = enum.auto()


class Place(NamedTuple):
    """What a state stands for."""

    epoch: int
    batches_done: int = 0
    was_broken_off: bool = False
    # Where nested passes have used up the epochs in between.
    next_epoch: int | None = None


@dataclasses.dataclass(eq=False)
class Pass:
    # None until the first `next`.
    place: Place | None = None
    is_look: bool = True
    holds_state: bool = True
    times_overtaken: int = 0
    was_interrupted: bool = False


class Model:
    def __init__(self, job):
        self.job = job
        self.next_epoch = 0
        self.is_named = False
        self.restored = None
        self.broken_off_at = None
        # The one that last advanced is at the end.
        self.open_passes = []
        self.last_batch_at = None

    def length(self, epoch):
        return len(steps_of(self.job, epoch))

    def step_before(self, place):
        return steps_of(self.job, place.epoch)[place.batches_done - 1]

    def is_at_end(self, place):
        return place.batches_done == self.length(place.epoch)

    def is_known_to_be_at_end(self, place):
        return self.is_at_end(place) and self.job.knows_its_last_batch

    def start_of_next_pass(self):
        if self.restored is not None and self.restored.epoch == self.next_epoch:
            return self.restored
        return Place(self.next_epoch)

    def holder(self):
        """The open pass that the state and the length follow."""
        return next((each for each in reversed(self.open_passes) if each.holds_state), None)

    def state(self):
        place = self.broken_off_at if self.holder() is None else self.holder().place
        if place is None:
            return self.start_of_next_pass()
        if self.next_epoch > place.epoch + 1:
            return place._replace(next_epoch=self.next_epoch)
        return place._replace(next_epoch=self.restored_successor(place.epoch))

    def restored_successor(self, epoch):
        return self.restored.next_epoch if self.restored is not None and self.restored.epoch == epoch else None

    def facts(self):
        if self.open_passes:
            return self.step_before(self.open_passes[-1].place).facts
        if self.last_batch_at is not None:
            return self.step_before(self.last_batch_at).facts
        return [], False, 1.0

    def next(self, current):
        if current.was_interrupted:
            self.open_passes.remove(current)
            return NoBatch.REFUSED
        if current.place is None:
            return self._first_next(current)
        self.open_passes.remove(current)
        if current.is_look:
            self._go_beyond_a_look(current)
        if not self.is_at_end(current.place):
            return self._hand_out(current, current.place)
        if current.holds_state:
            self.broken_off_at = None
        return NoBatch.ENDED

    def _first_next(self, current):
        start = self.start_of_next_pass()
        if not self.is_at_end(start):
            return self._hand_out(current, start)
        rolls_on = start.was_broken_off and not self.is_named
        self._overtake_open_passes()
        self._use_up(start.epoch)
        if rolls_on:
            return self._first_next(current)
        return NoBatch.ENDED

    def _hand_out(self, current, place):
        current.place = Place(place.epoch, place.batches_done + 1)
        current.holds_state = True
        current.times_overtaken = 0
        self.open_passes.append(current)
        self.last_batch_at = current.place
        return self.step_before(current.place).batch

    def _go_beyond_a_look(self, current):
        current.is_look = False
        self._overtake_open_passes()
        self._use_up(current.place.epoch)

    def _overtake_open_passes(self):
        for other in self.open_passes:
            other.times_overtaken += 1
            if other.is_look or other.times_overtaken == 2:
                other.holds_state = False

    def _use_up(self, epoch):
        if epoch == self.next_epoch:
            self.next_epoch = self.restored_successor(epoch) or epoch + 1
            self.is_named = False
        self.restored = None
        self.broken_off_at = None

    def drop(self, current):
        if current.place is None:
            self._drop_unstarted()
            return
        self.open_passes.remove(current)
        if current.is_look or not current.holds_state:
            return
        if self.is_known_to_be_at_end(current.place):
            self.broken_off_at = None
        else:
            self.broken_off_at = current.place._replace(was_broken_off=True)

    def _drop_unstarted(self):
        """`zip` never asks its second loader if the first is empty. A restored epoch with nothing left then ends."""
        if self.is_known_to_be_at_end(self.start_of_next_pass()):
            self._use_up(self.next_epoch)

    def set_epoch(self, epoch):
        for each in self.open_passes:
            if each.place.epoch != epoch:
                each.holds_state = False
        self.next_epoch = epoch
        self.is_named = True
        self.broken_off_at = None

    def restore(self, place):
        for each in self.open_passes:
            each.holds_state = False
            each.was_interrupted = True
        self.next_epoch = place.epoch
        self.is_named = False
        self.restored = place
        self.broken_off_at = None


class Iteration(NamedTuple):
    """One pass, in the loader and in the model."""

    iterator: object
    modelled: Pass


def next_of(iterator):
    try:
        return plain(next(iterator, NoBatch.ENDED))
    except ReloaderError as error:
        assert "Start a new pass" in str(error)
        return NoBatch.REFUSED


def pickled(loader):
    return pickle.loads(pickle.dumps(loader))


# Which of the kept iterators or saved states to take, counted round from the newest.
CHOICES = st.integers(0, 3)
with_a_kept_iterator = precondition(lambda machine: machine.kept)


def chosen(items, choice):
    return items[-1 - choice % len(items)]


class LoaderMachine(RuleBasedStateMachine):
    """Every pass that starts while an iterator is kept is a nested one."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.kept = []
        # Pairs of a state as JSON and its place in the model.
        self.saved = []

    @initialize(placement=st.sampled_from(PLACEMENTS), seed=st.sampled_from([1, 2]))
    def distribute(self, placement, seed):
        self.job = Job(self.kind, *placement, seed)
        self.loader = self.job.new_loader()
        self.model = Model(self.job)
        self.save()

    def start(self):
        iteration = Iteration(iter(self.loader), Pass())
        self.kept.append(iteration)
        return iteration

    def advance(self, iteration, steps):
        """Says whether the pass is still open."""
        for _ in range(steps):
            expected = self.model.next(iteration.modelled)
            assert next_of(iteration.iterator) == expected
            self.facts_and_state_are_the_models()
            if isinstance(expected, NoBatch):
                self.kept.remove(iteration)
                return False
        return True

    def drop(self, iteration):
        """The iterator is finalized once its caller returns, as it is after a `break`."""
        self.kept.remove(iteration)
        self.model.drop(iteration.modelled)

    def take_and_drop(self, steps):
        iteration = self.start()
        if self.advance(iteration, steps):
            self.drop(iteration)

    def replace_loader(self, loader, place):
        self.kept.clear()
        self.loader = loader
        self.model = Model(self.job)
        self.model.restore(place)

    @rule()
    def look(self):
        self.take_and_drop(1)

    @rule()
    def whole_pass(self):
        assert not self.advance(self.start(), steps=100)

    @rule(steps=st.integers(0, 4))
    def pass_with_a_break(self, steps):
        self.take_and_drop(steps)

    @rule()
    def pass_dropped_after_its_last_batch(self):
        start = self.model.start_of_next_pass()
        self.take_and_drop(self.model.length(start.epoch) - start.batches_done)

    @rule(steps=st.integers(1, 3))
    def keep_an_iterator(self, steps):
        self.advance(self.start(), steps)

    @rule(outer_steps=st.integers(1, 2), inner_steps=st.integers(1, 7), drops_inner=st.booleans())
    def nested_pass(self, outer_steps, inner_steps, drops_inner):
        outer = self.start()
        if not self.advance(outer, outer_steps):
            return
        if drops_inner:
            self.take_and_drop(inner_steps)
        else:
            self.keep_an_iterator(inner_steps)
        self.facts_and_state_are_the_models()
        self.advance(outer, 1)

    @with_a_kept_iterator
    @rule(choice=CHOICES, steps=st.integers(1, 3))
    def step_a_kept_iterator(self, choice, steps):
        self.advance(chosen(self.kept, choice), steps)

    @with_a_kept_iterator
    @rule(choice=CHOICES)
    def drop_a_kept_iterator(self, choice):
        self.drop(chosen(self.kept, choice))

    @rule(epochs_ahead=st.integers(-2, 2), through_sampler=st.booleans())
    def set_epoch(self, epochs_ahead, through_sampler):
        epoch = max(0, self.model.next_epoch + epochs_ahead)
        receiver = self.loader.sampler if through_sampler else self.loader
        receiver.set_epoch(epoch)
        self.model.set_epoch(epoch)

    @rule()
    def length(self):
        if self.kind in WITHOUT_LENGTH:
            with pytest.raises(TypeError, match="no length"):
                len(self.loader)
            return
        holder = self.model.holder()
        epoch = self.model.next_epoch if holder is None else holder.place.epoch
        assert len(self.loader) == self.model.length(epoch)

    @rule()
    def save(self):
        self.saved.append((json.dumps(self.loader.state_dict()), self.model.state()))

    @rule(choice=CHOICES)
    def restore_into_the_same_loader(self, choice):
        self.save()
        text, place = chosen(self.saved, choice)
        self.loader.load_state_dict(json.loads(text))
        self.model.restore(place)

    @rule(choice=CHOICES)
    def restore_into_a_new_loader(self, choice):
        self.save()
        text, place = chosen(self.saved, choice)
        # The state brings its own seed.
        loader = dataclasses.replace(self.job, seed=99).new_loader()
        loader.load_state_dict(json.loads(text))
        self.replace_loader(loader, place)

    @rule(duplicate=st.sampled_from([pickled, copy.deepcopy]))
    def go_on_with_a_copy(self, duplicate):
        self.replace_loader(duplicate(self.loader), self.model.state())

    @invariant()
    def facts_and_state_are_the_models(self):
        assert facts_of(self.loader) == self.model.facts()
        place = self.model.state()
        state = state_of(self.loader)
        if place.batches_done:
            assert state == self.model.step_before(place).state
        else:
            assert (state["seed"], state["epoch"], state["position"]) == (self.job.seed, place.epoch, 0)


@pytest.mark.filterwarnings("ignore:The loader was started twice in a row")
@pytest.mark.parametrize("kind", KINDS)
def test_the_loader_does_what_the_model_does(kind):
    quick_and_repeatable = settings(
        # Each new loader of a subclass takes trial passes, which are slow.
        max_examples=40 if kind == "subclass" else 150,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: LoaderMachine(kind), settings=quick_and_repeatable)
