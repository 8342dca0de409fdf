"""Bringing all ranks' rows together: small columns in one message, and large ones straight into their places."""

from collections.abc import Callable
from typing import Any, NamedTuple

from reloader._errors import ReloaderError
from reloader._outputs.dense import Form, form_of
from reloader._outputs.joining import Columns, Integers, LargeColumn, join_columns
from reloader._outputs.rows import Rows, Schema
from reloader._outputs.tree import Path
from reloader._ranks import Channel, require_same, shared, wire

# From this size on one rank, a column is worth messages of its own.
_LARGE_BYTES = 512 << 10


class _Cargo(NamedTuple):
    columns: Columns
    keys: Any


class _Notice(NamedTuple):
    """What every rank learns of one rank's rows."""

    dst: int | None
    schema: Schema
    header: Any
    rows: int
    # Of the columns whose chunks are all dense and alike.
    forms: dict[Path, Form]
    # If all ranks get it, and it has no large column.
    cargo: _Cargo | None


class Pool:
    """All ranks' rows on their way to rank `dst`, or to all. Every rank makes it, and then calls `join`.

    `prepare` may still add to `rows`. It gives a header for all ranks, and keys for those that get the result.
    """

    def __init__(self, channel: Channel, rows: Rows, dst: int | None, prepare: Callable[[], tuple[Any, Any]]) -> None:
        self._channel = channel
        self._dst = dst
        self._own = _Cargo({}, None)
        notices = channel.share(lambda: self._notice(rows, prepare))
        require_same([notice.dst for notice in notices], "dst", "Pass the same dst on every rank.")
        self.schema = common_schema([notice.schema for notice in notices], channel, final=True)
        self.headers = [notice.header for notice in notices]
        counts = [notice.rows for notice in notices]
        self._large = {
            path: LargeColumn(channel, dst, form, counts, self._own.columns.pop(path, []))
            for path, form in _large_in_common(notices).items()
        }
        cargoes = self._cargoes(notices)
        self._own = _Cargo({}, None)
        # Both are by rank, and empty on a rank that gets no result.
        self.parts = [cargo.columns for cargo in cargoes]
        self.keys = [cargo.keys for cargo in cargoes]

    @property
    def has_result(self) -> bool:
        return self._dst in (None, self._channel.rank)

    def _notice(self, rows: Rows, prepare: Callable[[], tuple[Any, Any]]) -> _Notice:
        self._channel.check_member(self._dst, "dst")
        header, keys = prepare()
        count = rows.count
        self._own = _Cargo(rows.take(), keys)
        forms = _forms(self._own.columns)
        goes_along = self._dst is None and not any(_is_large(form, count) for form in forms.values())
        return _Notice(self._dst, rows.schema, header, count, forms, self._packed() if goes_along else None)

    def _packed(self) -> _Cargo:
        return _Cargo({path: wire.Chunks(chunks) for path, chunks in self._own.columns.items()}, self._own.keys)

    def _cargoes(self, notices: list[_Notice]) -> list[_Cargo]:
        cargoes = [notice.cargo for notice in notices if notice.cargo is not None]
        if len(cargoes) < len(notices):
            cargoes = self._channel.send_to(self._dst, self._packed()) or []
        if len(cargoes) > 1 and cargoes[0] is cargoes[-1]:
            # Equal messages are not sent, so each rank has its own W times over. Their rows must not share memory.
            return [wire.decode(wire.encode(cargo).numpy()) for cargo in cargoes]
        return cargoes

    def join(self, places: Integers | None, saves_memory: bool = False) -> dict[Path, Any]:
        """Each column, with row i in rank order at `places[i]`. It `saves_memory` at the cost of two more copies."""
        if not self.has_result:
            for column in self._large.values():
                column.send()
            return {}
        joined = {path: column.receive(places, saves_memory) for path, column in self._large.items()}
        return joined | join_columns(self.parts, places)


def _forms(columns: Columns) -> dict[Path, Form]:
    forms = {}
    for path, chunks in columns.items():
        form = form_of(chunks[0])
        if form is not None and all(form_of(chunk) == form for chunk in chunks[1:]):
            forms[path] = form
    return forms


def _is_large(form: Form, count: int) -> bool:
    return count * form.row_bytes >= _LARGE_BYTES


def _large_in_common(notices: list[_Notice]) -> dict[Path, Form]:
    fullest = max(notices, key=lambda notice: notice.rows)
    return {
        path: form
        for path, form in fullest.forms.items()
        if _is_large(form, fullest.rows) and all(each.forms.get(path) == form for each in notices if each.rows)
    }


def common_schema(schemas: list[Schema], channel: Channel, final: bool) -> Schema:
    """The schema of all ranks' rows. Every rank has the same `schemas`, so all raise alike."""
    try:
        schema = Schema.common(schemas, channel.rank)
        if final:
            schema.require_settled()
    except ReloaderError as error:
        shared(error)
        raise
    return schema
