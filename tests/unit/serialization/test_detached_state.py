"""State that a library's pickle drops, or detaches from its owner, is keyed and restored.

Each test imports its library, so that collecting the tests stays fast.
"""

import io
from collections import defaultdict
from functools import update_wrapper

import pytest

from tests.unit.serialization.samples import compute_fingerprint, repeat_mutations, round_trip


def create_figure():
    import plotly.graph_objects as go

    return go.Figure(go.Scatter(y=[1]), layout={"template": None})


def test_parts_of_a_plotly_figure_stay_attached():
    figure = create_figure()
    figure, marker, axis = round_trip((figure, figure.data[0].marker, figure.layout.xaxis))
    marker.size = 3
    axis.type = "log"
    assert figure.to_dict()["data"][0]["marker"] == {"size": 3}
    assert figure.to_dict()["layout"]["xaxis"] == {"type": "log"}


def test_patched_plotly_figure_can_be_edited():
    def edit_trace(trace):
        trace.name = "first"

    target = create_figure()
    repeat_mutations(edit_trace, create_figure().data[0], target.data[0])
    target.data[0].mode = "lines"
    assert target.to_dict()["data"][0].items() >= {("name", "first"), ("mode", "lines")}


def test_geometry_keeps_its_precision():
    import shapely

    exact = shapely.box(0, 0, 1, 1)
    rounded = shapely.set_precision(exact, 0.5, "pointwise")
    assert compute_fingerprint(rounded) != compute_fingerprint(exact)
    assert round_trip(rounded).intersection(shapely.box(0, 0, 0.6, 0.6)).area == 0.25


class Dimensions(defaultdict):
    def __init__(self, owner):
        super().__init__(list)
        self.owner = owner


def test_library_subclass_of_defaultdict_keeps_its_factory_and_attributes(monkeypatch):
    monkeypatch.setattr(Dimensions, "__module__", "json")
    monkeypatch.setattr("json.Dimensions", Dimensions, raising=False)
    restored = round_trip(Dimensions("sheet"))
    assert (restored.owner, restored["width"]) == ("sheet", [])


class Memoized:
    """A decorator that, like `lru_cache`, is pickled by name."""

    def __init__(self, function):
        update_wrapper(self, function)
        self.cache = {}

    def __reduce__(self):
        return self.__qualname__


def test_attributes_of_a_wrapper_that_is_pickled_by_name_are_state():
    namespace = {"__name__": "__main__"}
    exec("def square(x): return x * x", namespace)
    original, target = Memoized(namespace["square"]), Memoized(namespace["square"])
    repeat_mutations(lambda wrapper: wrapper.cache.update({2: 4}), original, target)
    assert target.cache == {2: 4}


class Number:
    __slots__ = ("digits", "name")


class Constant(Number):
    @property
    def digits(self):
        return [len(self.name)]


class ConstantWithState(Constant):
    def __getstate__(self):
        return self.digits

    def __setstate__(self, digits):
        self.digits = digits


def test_state_that_a_property_computes_is_not_patched():
    original, target = ConstantWithState(), ConstantWithState()
    original.name = target.name = ["e"]
    original.alias, target.alias = original.name, target.name
    repeat_mutations(lambda constant: constant.name.append("!"), original, target)
    assert target.digits == [2]


def test_slot_that_a_property_hides_is_not_patched():
    original, target = Constant(), Constant()
    original.name = target.name = "e"
    repeat_mutations(lambda constant: setattr(constant, "name", "pi"), original, target)
    assert target.digits == [2]


@pytest.mark.parametrize("is_in_memory", [False, True])
@pytest.mark.parametrize("image_format", ["GIF", "TIFF"])
def test_restored_image_has_all_its_frames(tmp_path, image_format, is_in_memory):
    from PIL import Image

    first, *others = (Image.new("L", (2, 2), shade) for shade in (0, 60, 120))
    source = io.BytesIO() if is_in_memory else tmp_path / "image"
    first.save(source, image_format, save_all=True, append_images=others)
    with Image.open(source) as image:
        image.seek(1)
        with round_trip(image) as restored:
            assert (restored.tell(), compute_fingerprint(restored)) == (
                1,
                compute_fingerprint(image),
            )
            restored.seek(2)
            assert restored.convert("L").getpixel((0, 0)) == 120
