"""Adapters for matplotlib, Pillow, scikit-learn and xarray."""

import io

import pytest
import xarray
from matplotlib.figure import Figure
from PIL import Image
from sklearn.utils import Bunch

from tests.unit.serialization.samples import compute_fingerprint, repeat_mutations, round_trip


@pytest.mark.parametrize("image_format", ["GIF", "TIFF", "PNG"])
def test_every_frame_of_an_in_memory_image_is_fingerprinted(image_format):
    def open_image(shade):
        first, second = (Image.new("L", (2, 2), color) for color in (0, shade))
        first.save(file := io.BytesIO(), image_format, save_all=True, append_images=[second])
        return Image.open(file)

    first, same, other = (compute_fingerprint(open_image(shade)) for shade in (9, 9, 99))
    assert first == same != other


def test_round_trip_preserves_the_fingerprint_of_a_bunch():
    bunch = Bunch(data=[1])
    assert compute_fingerprint(round_trip(bunch)) == compute_fingerprint(bunch)


def test_repr_of_a_dataset_does_not_change_its_fingerprint():
    dataset = xarray.Dataset({"v": ("t", [1.0])}, {"t": [5]})
    expected = compute_fingerprint(dataset)
    repr(dataset), dataset.encoding, dataset.v.encoding
    assert compute_fingerprint(dataset) == expected


def create_image():
    return Figure().subplots().imshow([[0, 1]])


def add_colorbar(image):
    image.figure.colorbar(image)


def test_restored_colorbar_follows_its_image():
    add_colorbar(image := create_image())
    restored = round_trip(image)
    restored.set_clim(0, 5)
    assert restored.colorbar.ax.get_ylim() == (0, 5)


def test_patch_links_an_earlier_image_to_a_new_colorbar():
    repeat_mutations(add_colorbar, create_image(), target := create_image())
    target.set_clim(0, 5)
    assert target.colorbar.ax.get_ylim() == (0, 5)


def test_callback_of_an_axes_is_keyed_and_saved():
    axes = Figure().subplots()
    fingerprint = compute_fingerprint(axes)
    axes.callbacks.connect("xlim_changed", lambda changed: changed.set_title("zoomed"))
    assert compute_fingerprint(axes) != fingerprint
    restored = round_trip(axes)
    restored.set_xlim(1, 2)
    assert restored.get_title() == "zoomed"
