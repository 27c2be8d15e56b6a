"""The fast reducer of plain instances applies only where pickle's default would."""

import dataclasses

from tests.unit.serialization.samples import round_trip


class Record:
    pass


def test_reducer_among_the_attributes_is_used():
    record = Record()
    record.__reduce_ex__ = lambda protocol: (str, ("reduced",))
    assert round_trip(record) == "reduced"


def test_reducer_of_cloudpickle_is_used():
    assert round_trip(dataclasses._FIELD) is dataclasses._FIELD
