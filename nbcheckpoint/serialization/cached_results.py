"""The entries of the user's `lru_cache` functions, and the objects that they share with callers.

Such an object is usually a singleton, such as a configuration or a model.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain
from types import FunctionType
from typing import Any

from nbcheckpoint._cpython import CacheEntry, list_lru_cache_entries
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import Patch
from nbcheckpoint.serialization.containers import ATOMIC_TYPES, has_exact_type
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.secret_words import may_name_secret
from nbcheckpoint.serialization.secrets import SecretRegistry

CACHED_FUNCTION_TYPE = type(cache(abs))


def list_mutated_results(graph: ObjectGraph) -> list[Any]:
    """Return the objects that the functions in `graph` had cached and that have changed since."""
    return [
        mutation.node
        for cache_graph in graph.cache_graphs
        for mutation in cache_graph.find_mutations()
        if mutation.node is not cache_graph.root[-1]  # New entries change the cache's own dict.
    ]


def list_cache_fingerprints(graph: ObjectGraph) -> list[str]:
    """Return the fingerprints of the contents of the caches in the input `graph`."""
    return [cache_graph.fingerprint for cache_graph in graph.cache_graphs]


def make_cache_patches(
    input_graphs: Mapping[str, ObjectGraph], assigned_values: Mapping[str, Any]
) -> dict[str, list[Patch]]:
    """Return the patches that repeat a run's changes to caches, by the variable that reaches each.

    Args:
        input_graphs: The graphs of the inputs, from before the run.
        assigned_values: The variables of the run, which may be new functions and classes.
    """
    caches: dict[Any, tuple[str, list[CacheEntry]]] = {}
    for name, value in assigned_values.items():
        caches |= dict.fromkeys(_iterate_cached_functions(value), (name, []))
    for name, graph in input_graphs.items():
        for function in graph.cached_functions:
            caches[function] = name, graph.cache_entries.get(function, [])
    patches: dict[str, list[Patch]] = {}
    for function, (name, previous_entries) in caches.items():
        if patch := _make_cache_patch(function, previous_entries):
            patches.setdefault(name, []).append(patch)
    return patches


def _iterate_cached_functions(value: Any) -> Iterator[Any]:
    """Yield the notebook's `value` if it is a cached function, or else its cached methods."""
    candidates = vars(value).values() if issubclass(type(value), type) else [value]
    for candidate in candidates:
        if type(candidate) is CACHED_FUNCTION_TYPE and candidate.__module__ == "__main__":
            yield candidate


def _make_cache_patch(function: Any, previous_entries: list[CacheEntry]) -> Patch | None:
    """Return the patch for `function`, or None if its cache still has just `previous_entries`."""
    wrapped = function.__wrapped__
    # The result of a function such as `get_token` may be a secret that no variable names.
    if type(wrapped) is not FunctionType or may_name_secret(wrapped.__name__):
        return None
    entries = list_lru_cache_entries(function)
    should_clear = False
    if previous_entries:
        previous_identities = set(map(_get_identities, previous_entries))
        new_entries = [item for item in entries if _get_identities(item) not in previous_identities]
        should_clear = len(entries) - len(new_entries) < len(previous_entries)
        entries = entries if should_clear else new_entries
    if not (entries or should_clear):
        return None
    return reconstructors.add_cached_results, function, (entries, should_clear)


def _flatten_entry(entry: CacheEntry) -> tuple[Any, ...]:
    arguments, keywords, result = entry
    return *arguments, *keywords.values(), result


def _get_identities(entry: CacheEntry) -> tuple[int, ...]:
    return tuple(map(id, _flatten_entry(entry)))


def is_cache_patch(patch: Patch) -> bool:
    """Return whether `patch` is one of those of `make_cache_patches`."""
    return patch[0] is reconstructors.add_cached_results


def are_patches_independent(
    patches: Mapping[str, list[Patch]], input_graphs: Mapping[str, ObjectGraph]
) -> bool:
    """Return whether the cache `patches`, by variable, can share no object with a run's values.

    That holds if they only add atoms to the caches in `input_graphs`.
    """
    for name, variable_patches in patches.items():
        for _, function, (entries, _) in variable_patches:
            if name not in input_graphs or function not in input_graphs[name].cached_functions:
                return False
            items = chain.from_iterable(map(_flatten_entry, entries))
            if not all(has_exact_type(item, ATOMIC_TYPES) for item in items):
                return False
    return True


def bind_live_results(values: dict[str, Any], patches: Iterable[Patch]) -> None:
    """Replace each of the loaded `values` by the equal result that its cache already has.

    Raises:
        UnsupportedObjectError: A cache has another result for a call that the run made.
    """
    secrets = SecretRegistry({})
    for _, function, (entries, should_clear) in filter(is_cache_patch, patches):
        if should_clear or not function.cache_info().currsize:
            continue
        live_results = {_get_key(entry): entry[2] for entry in list_lru_cache_entries(function)}
        present = [entry for entry in entries if _get_key(entry) in live_results]
        saved = [result for _, _, result in present]
        live = [live_results[_get_key(entry)] for entry in present]
        if ObjectGraph(saved, secrets).fingerprint != ObjectGraph(live, secrets).fingerprint:
            raise UnsupportedObjectError(f"`{function.__name__}` has cached another result since")
        replacements = dict(zip(map(id, saved), live, strict=True))
        values |= {name: replacements.get(id(value), value) for name, value in values.items()}


def _get_key(entry: CacheEntry) -> tuple[Any, ...]:
    arguments, keywords, _ = entry
    return arguments, tuple(keywords.items()), tuple(map(type, (*arguments, *keywords.values())))
