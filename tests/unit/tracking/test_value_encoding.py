"""A value that a run gave to a library is restored with the identities that it had."""

import gettext
import threading

import pytest

from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.tracking.value_encoding import UnsavableValueError, decode_value, encode_value


def test_function_that_a_library_generates_is_restored():
    encoded = encode_value(gettext.c2py("n > 1"), {}, SecretRegistry({}))
    assert list(map(decode_value(encoded, {}), [1, 2])) == [0, 1]


def test_restored_function_has_the_fingerprint_of_the_original():
    namespace = {"__name__": "__main__"}
    secrets = SecretRegistry({})
    function = eval("lambda: 1", namespace)
    restored = decode_value(encode_value(function, namespace, secrets), namespace)
    assert ObjectGraph(restored, secrets).fingerprint == ObjectGraph(function, secrets).fingerprint


def test_lambda_reads_the_live_variables():
    namespace = {"__name__": "__main__"}
    encoded = encode_value(eval("lambda: rate", namespace), namespace, SecretRegistry({}))
    assert decode_value(encoded, {"rate": 3})() == 3


def test_lambda_with_a_secret_is_not_saved():
    namespace = {"__name__": "__main__", "api_key": "q7Zk2Lm9Xw4Rt6Yp"}
    function = eval("lambda key=api_key: key", namespace)
    with pytest.raises(UnsavableValueError):
        encode_value(function, namespace, SecretRegistry(namespace))


def test_lock_is_not_saved():
    with pytest.raises(UnsavableValueError):
        encode_value([threading.Lock()], {}, SecretRegistry({}))
