import pytest

from reloader._ranks import Channel
from tests.support import on_ranks


@pytest.mark.parametrize("world", [2, 9], ids=["directly", "around the ring"])
def test_numbers_are_added_and_values_shared(world):
    def main(rank):
        channel = Channel.of()
        return channel.add_up(lambda: [rank, 0.5]), channel.exchange("alike"), channel.exchange(rank)

    expected = [sum(range(world)), world / 2], ["alike"] * world, list(range(world))
    assert on_ranks(world, main) == [expected] * world
