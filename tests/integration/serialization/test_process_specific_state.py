"""Library objects that hold addresses, entropy or hash order, which differ in each process."""

import pytest
from kernel_pair import RerunCase, vary_setup

DICOM_SETUP = """
import numpy, pydicom
def create_scan():
    scan = pydicom.Dataset()
    pixels = numpy.ones((300, 2), 'u1')
    scan.set_pixel_data(pixels, 'MONOCHROME2', 8, generate_instance_uid=False)
    return scan
"""
COPIED_STATE = """
import numpy as np
generator = np.random.RandomState()
generator.set_state(np.random.RandomState(@@).get_state())
"""


@pytest.mark.parametrize(
    ("setup", "body"),
    [
        ("", "scan = create_scan(); pixels = scan.pixel_array"),
        ("scan = create_scan()", "pixels = scan.pixel_array"),
        ("scan = create_scan(); pixels = scan.pixel_array", "scan.PatientID = '7'"),
    ],
    ids=["output", "decoded input", "edited input"],
)
def test_dicom_data_set_keeps_its_decoded_pixels(kernels, setup, body):
    kernels.assert_hits(RerunCase(DICOM_SETUP + setup, body, "scan.pixel_array is pixels"))


def test_dicom_data_set_discards_outdated_pixels(kernels):
    body = "scan = create_scan(); scan.pixel_array; scan['PixelData'].value = bytes(600)"
    kernels.assert_hits(RerunCase(DICOM_SETUP, body, "int(scan.pixel_array.sum())"))


def test_random_state_is_keyed_by_its_state_and_not_by_its_initial_entropy(kernels):
    body = "y = generator.normal()"
    kernels.assert_hits(RerunCase(COPIED_STATE.replace("@@", "1"), body, "[y, generator.normal()]"))
    kernels.assert_misses(vary_setup(COPIED_STATE, body))


def test_undefined_function_is_keyed_by_its_name_and_assumptions(kernels):
    setup = "import sympy; f = sympy.Function('f', positive=@@ == 1)"
    body = "y = f(1).is_positive"
    kernels.assert_hits(RerunCase(setup.replace("@@", "1"), body, "y"))
    kernels.assert_misses(vary_setup(setup, body))
