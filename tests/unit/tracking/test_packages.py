import numpy as np

from nbcheckpoint.tracking.packages import get_package_version, get_package_versions


def test_only_loaded_third_party_packages_have_versions():
    versions = get_package_versions(["numpy.linalg", "json", "nbcheckpoint", __name__, None])
    assert list(versions) == ["Python", "numpy"]
    assert versions["numpy"] == np.__version__
    assert get_package_version("absent_package") == "not installed"
