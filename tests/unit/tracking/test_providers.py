import time

import pytest

from nbcheckpoint.tracking import providers
from nbcheckpoint.tracking.inputs import ExpiryInput, InputKey, InputKind, parse_keys


def test_every_kind_has_a_provider():
    assert providers.PROVIDERS.keys() == set(InputKind)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("variable:<call>.model", "`model`"),
        ("variable:<call>.<function>", "the function"),
        ("lazy:np numpy", "`np`"),
        ("names:__main__", "the set of variables"),
        ("wrote:out.csv", "out.csv"),
        ('glob:p ["data", "*.csv"]', "the list of data/*.csv"),
        ("appended:0 5 my log", "my log"),
        ("environment:*", "the environment"),
        ("environment:HOME", "$HOME"),
        ("process:the working folder", "the working directory"),
        ("until:00000000012.500 fit", "the age of a call of fit"),
        ("sharing:", "which inputs are the same object"),
    ],
)
def test_description(label, expected):
    assert providers.describe_inputs([InputKey.parse(label)]) == expected


def test_equal_descriptions_are_listed_once():
    assert providers.describe_inputs(parse_keys(["file:a", "wrote:a"])) == "a"
    assert providers.describe_inputs([]) == ""


@pytest.mark.parametrize(
    ("label", "pattern", "expected"),
    [
        ("variable:helpers.x", "helpers", True),
        ("variable:helpers2.x", "helpers", False),
        ("variable:<call>.client", "client", True),
        ("lazy:np numpy", "np", True),
        ("file:data/a.csv", "data", True),
        ("file:data2/a.csv", "data", False),
        ("wrote:data/a.csv", "*.csv", True),
        ("glob:g data/*.csv", "data", True),
        ("appended:0 5 logs/a", "logs", True),
        ("secret:$TOKEN", "TOKEN", True),
        ("random:numpy", "random", True),
        ("seed:torch", "torch", True),
        ("depends:data", "data", False),
    ],
)
def test_ignore_pattern(label, pattern, expected):
    assert providers.is_ignored(InputKey.parse(label), ["other", pattern]) is expected


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("variable:x", None),
        ("variable:<call>.x", None),
        ("variable:a.b.x", "a.b"),
        ("lazy:helpers.np numpy.linalg", "helpers"),
        ("names:helpers", "helpers"),
        ("package:Python", None),
        ("package:numpy", "numpy"),
        ("file:a.b", None),
    ],
)
def test_required_module(label, expected):
    assert providers.get_required_module(InputKey.parse(label)) == expected


def test_kinds_that_are_on_disk_or_machine_specific():
    keys = [InputKey(kind, "") for kind in InputKind]
    on_disk = {"file", "wrote", "present", "link", "modified", "mode", "listing", "glob"}
    on_disk |= {"status", "times", "tree"}
    assert {key.kind for key in keys if providers.is_on_disk(key)} == on_disk
    machine_specific = {key.kind for key in keys if providers.is_machine_specific(key)}
    assert machine_specific == {*on_disk, "appended", "environment"}


def test_new_provider_propagates_by_default():
    class ConstantProvider(providers.InputProvider):
        def compute_digest(self, key, context):
            return "constant"

    assert ConstantProvider().propagates_to_caller("constant")


def test_only_an_unseeded_generator_propagates():
    provider = providers.get_provider(InputKind.RANDOM_STATE)
    assert provider.propagates_to_caller("unseeded")
    assert not provider.propagates_to_caller("0" * 32)


def test_expiry_holds_until_its_time(resolver):
    assert resolver.compute_digest(ExpiryInput(time.time() + 60, "fit").to_key()) == "True"
    assert resolver.compute_digest(ExpiryInput(time.time() - 60, "fit").to_key()) == "False"
