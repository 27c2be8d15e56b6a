"""Chains of references that are too long for recursion are saved."""

from tests.unit.serialization.samples import round_trip

CHAIN_LENGTH = 30_000


class Link:
    def __init__(self, previous):
        self.neighbors = [previous]
        if previous:
            previous.neighbors.append(self)


def test_doubly_linked_chain_keeps_its_length_and_aliases():
    first = last = Link(None)
    for _ in range(CHAIN_LENGTH):
        last = Link(last)
    first, link = round_trip((first, last))
    for _ in range(CHAIN_LENGTH):
        assert link.neighbors[0].neighbors[1] is link
        link = link.neighbors[0]
    assert link is first
