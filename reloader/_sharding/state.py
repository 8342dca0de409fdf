"""The stored form of a loader's position. docs/resume.md describes it."""

import copy
import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any

from reloader._errors import ReloaderValueError

FORMAT = "reloader.loader"
_VERSION = 5
_COMMON_TYPES: dict[str, Any] = {
    "seed": int,
    "epoch": int,
    "position": int,
    "spent": bool,
    "source": dict,
    "rank": int,
    "world_size": int,
    "digest": str | None,
    "samplers": list | None,
    "digest_at": list | None,
}
_TYPES_OF_VERSION_2 = _COMMON_TYPES | {
    "checksum": list | None,
    "memory": str | None,
    "rank_seeds": str,
    "left": bool,
    "data": str | None,
}
_TYPES_OF_VERSION_3 = _TYPES_OF_VERSION_2 | {"stream": dict | None, "shards": dict | None, "has_earlier_rules": bool}
_TYPES_IN_A_TEXT = {
    3: _TYPES_OF_VERSION_3,
    4: _TYPES_OF_VERSION_3 | {"next_epoch": int},
    5: _TYPES_OF_VERSION_3 | {"next_epoch": int | None},
}
# torch.distributed.checkpoint opens only a checkpoint that has all keys of a new loader's state, and takes each value
# from any rank. So the keys stay those of version 1, and all else is one JSON text under "digest".
_OUTSIDE_THE_TEXT = ("seed", "epoch", "position", "spent", "source", "world_size", "samplers")
# A change in these matters even between epochs.
_ALWAYS_COMPARED = ("unit", "length")
START_OVER = "Restore it into a loader built as before, or leave the state out and call set_epoch to start an epoch."
GO_ON_REGARDLESS = "To go on regardless, pass verify=False."


class RankSeeds(enum.Enum):
    """Whose random numbers are its own among presharded ranks. If the user seeded them alike, they may rely on that."""

    SHARED = "shared"
    OWN = "own"
    # Rank 0 cannot wait to hear how the others were seeded, so it draws the numbers that all would share.
    OWN_AFTER_FIRST = "own after rank 0"
    UNDECIDED = "undecided"

    def salt(self, rank: int) -> tuple[int, ...]:
        """What to add to a seed on `rank`."""
        if self is RankSeeds.OWN or (self is RankSeeds.OWN_AFTER_FIRST and rank):
            return (rank,)
        return ()


@dataclasses.dataclass(frozen=True)
class OrderRecord:
    """What lets a restored loader bring its samplers back, and see that their order is the same."""

    digest: str | None = None
    checksum: list[int] | None = None
    # The samplers' own states.
    samplers: list[Any] | None = None
    memory: str | None = None
    stream: dict[str, Any] | None = None
    shards: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class LoaderState:
    seed: int
    epoch: int
    position: int
    spent: bool
    source: dict[str, Any]
    rank: int
    world_size: int
    rank_seeds: str
    left: bool = False
    digest: str | None = None
    digest_at: list[int] | None = None
    checksum: list[int] | None = None
    samplers: list[Any] | None = None
    memory: str | None = None
    data: str | None = None
    stream: dict[str, Any] | None = None
    shards: dict[str, Any] | None = None
    # Whether its epoch was begun without spreading batches of one sample, and without seeding private generators.
    has_earlier_rules: bool = False
    # The epoch that follows, where passes inside this one have used up some.
    next_epoch: int | None = None
    # Not stored. False after `verify=False`.
    is_verified: bool = True

    def to_dict(self) -> dict[str, Any]:
        details = dict(vars(self))
        del details["is_verified"]
        outside = {name: copy.deepcopy(details.pop(name)) for name in _OUTSIDE_THE_TEXT}
        if self.source.get("presharded"):
            details["samplers"] = self.samplers  # they belong to this rank
        return {
            "format": FORMAT,
            "version": _VERSION,
            **outside,
            "rank": self.rank,
            "digest": json.dumps(details, separators=(",", ":")),
            "digest_at": None,
            "seeds_by_rank": False,
        }

    @classmethod
    def from_dict(cls, stored: object) -> "LoaderState":
        if not isinstance(stored, Mapping) or stored.get("format") != FORMAT:
            raise ReloaderValueError("This is not a DistributedLoader's state. Pass what its state_dict() returned.")
        version = stored.get("version")
        if version == 1:
            fields = _checked(stored, _COMMON_TYPES | {"seeds_by_rank": bool})
            fields["rank_seeds"] = RankSeeds.SHARED.value
            if fields.pop("seeds_by_rank"):
                fields["rank_seeds"] = RankSeeds.OWN.value
        elif version == 2:
            fields = _checked(stored, _TYPES_OF_VERSION_2)
        elif version in (3, 4, 5):
            fields = _checked({**stored, **_json_object(stored.get("digest"), "digest")}, _TYPES_IN_A_TEXT[version])
        else:
            raise ReloaderValueError(
                f"This state has format version {version!r}, and this reloader reads versions up to {_VERSION}. "
                "Upgrade reloader."
            )
        fields.setdefault("has_earlier_rules", fields["position"] > 0)
        for name in ("memory", "data"):
            _json_object(fields.get(name) or "{}", name)
        if fields["rank_seeds"] not in [each.value for each in RankSeeds]:
            raise damaged("rank_seeds")
        return cls(**fields)

    @property
    def mid_epoch(self) -> bool:
        return self.position > 0 and not self.spent

    def unverified(self) -> "LoaderState":
        """This state without what describes the data and their order."""
        return dataclasses.replace(self, digest=None, checksum=None, data=None, is_verified=False)

    def check_source(self, signature: dict[str, Any], verify: bool) -> None:
        for name in {**signature, **self.source}:
            describes_data = name in ("length", "shards") or "hash" in name
            matters = (self.mid_epoch or name in _ALWAYS_COMPARED) and (verify or not describes_data)
            if matters and self.source.get(name) != signature.get(name):
                fix = START_OVER
                if describes_data:
                    fix = f"{START_OVER} {GO_ON_REGARDLESS}"
                raise ReloaderValueError(
                    f"This state is from a loader with {name}={self.source.get(name)!r}, but this one has "
                    f"{name}={signature.get(name)!r}. {fix}"
                )

    def check_world(self, world: int) -> None:
        if self.source.get("presharded") and self.mid_epoch and world != self.world_size:
            raise ReloaderValueError(
                f"This state is from {self.world_size} ranks, and a presharded loader cannot resume mid-epoch on "
                f"{world}. {START_OVER}"
            )

    def describes(self, rank: int, world: int) -> bool:
        """Whether its record of the order holds for this rank. A presharded loader's is its writer's alone."""
        return not self.source.get("presharded") or (rank, world) == (self.rank, self.world_size)

    def beyond_the_end(self) -> ReloaderValueError:
        return ReloaderValueError(
            f"This state's position, {self.position}, lies beyond the end of epoch {self.epoch}, so it is damaged or "
            f"from other data. {START_OVER}"
        )


def other_order(what: str, fix: str) -> ReloaderValueError:
    return ReloaderValueError(
        f"Cannot resume: {what} gives its samples in another order than when the state was saved, so samples would be "
        f"repeated and lost. {fix} {GO_ON_REGARDLESS}"
    )


def _checked(stored: Mapping[str, Any], types: dict[str, Any]) -> dict[str, Any]:
    for name, kind in types.items():
        value = stored.get(name, ...)
        if not isinstance(value, kind) or (kind is int and name != "seed" and value < 0):
            raise damaged(name)
    return {name: copy.deepcopy(stored[name]) for name in types}


def _json_object(text: Any, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise damaged(name) from error


def damaged(name: str) -> ReloaderValueError:
    return ReloaderValueError(f"This state is damaged: its {name!r} is missing or wrong. Use another one.")
