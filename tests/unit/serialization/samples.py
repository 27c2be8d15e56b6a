"""Sample classes, and shortcuts for fingerprinting and pickling without secrets."""

from collections import namedtuple

from nbcheckpoint.serialization.adapter import apply_patches
from nbcheckpoint.serialization.loader import load_object
from nbcheckpoint.serialization.object_graph import ObjectGraph, build_node_table
from nbcheckpoint.serialization.pickler import PicklerOptions, dump_object
from nbcheckpoint.serialization.rebuild import DefinitionResolver
from nbcheckpoint.serialization.secrets import SecretRegistry

SECRET = "sk-4f9a1c77b2e0"

Pair = namedtuple("Pair", "a b")


class Slotted:
    __slots__ = ("a", "b")

    def __init__(self, **values):
        for name, value in values.items():
            setattr(self, name, value)


class Hashed(Slotted):
    def __hash__(self):
        return self.a


def build_graph(value):
    return ObjectGraph(value, SecretRegistry({}))


def compute_fingerprint(value):
    """Return the fingerprint of `value`, which must be fully readable."""
    graph = build_graph(value)
    assert graph.unreadable_reason is None
    return graph.fingerprint


def dump_value(value, secrets=None, **options):
    return dump_object(value, PicklerOptions({}, set(), **options), secrets or SecretRegistry({}))


def load_value(pickler, node_table=(), reveal_secrets=str):
    arrays = [array.copy() for array in pickler.out_of_band_arrays]
    resolver = DefinitionResolver(id, id)
    return load_object(pickler.chunks, arrays, list(node_table), resolver, reveal_secrets)


def round_trip(value):
    """Return the result of pickling and unpickling `value`."""
    return load_value(dump_value(value))


def repeat_mutations(mutate, original, target):
    """Call `mutate(original)`, and apply the stored patches to the equal value `target`."""
    graph = build_graph(original)
    mutate(original)
    patches = [mutation.make_patch() for mutation in graph.find_mutations()]
    pickler = dump_value(patches, node_table=build_node_table(graph))
    apply_patches(load_value(pickler, build_node_table(build_graph(target))))
