"""Computes the digests that inputs have now."""

import copy
import sys
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter
from typing import Any, Self

from nbcheckpoint._cpython import get_lru_cache_contents, list_lru_cache_entries
from nbcheckpoint.serialization import lazy_imports
from nbcheckpoint.serialization.iterator_graph import build_input_graph
from nbcheckpoint.serialization.object_graph import ObjectGraph, compute_aliasing_digest
from nbcheckpoint.serialization.part_graph import PartGraph
from nbcheckpoint.serialization.parts import is_part_name, split_part_name
from nbcheckpoint.serialization.scopes import UNBOUND, Scopes, split_variable_name
from nbcheckpoint.serialization.secrets import SecretRegistry, compute_secret_digest
from nbcheckpoint.storage.store import NO_NOTEBOOK, Store
from nbcheckpoint.tracking.files.digests import FileDigests, compute_names_digest
from nbcheckpoint.tracking.hooks import unwrap_hooked
from nbcheckpoint.tracking.inputs import (
    UNDEFINED_DIGEST,
    InputKey,
    InputKind,
    Inputs,
    get_whole_key,
    make_variable_key,
    select_names,
)
from nbcheckpoint.tracking.library_values import Overrides
from nbcheckpoint.tracking.providers import PROVIDERS
from nbcheckpoint.tracking.setting_tracker import SettingStates


class InputResolver:
    """Reads inputs through their providers.

    Each variable is traversed once. Its graph serves the lookup, and then the run or the hit.

    Attributes:
        notebook: The notebook whose own invalidations of steps apply.
        graphs: The graph of each variable that has been traversed, as it was then.
        cache_digests: For each of them that reaches an `lru_cache`, the digest of the results.
        verified_settings: The library settings that a cached validation has found unchanged.
        verified_overrides: The same for the overrides of each package.
    """

    def __init__(
        self,
        scopes: Scopes,
        store: Store,
        files: FileDigests,
        secrets: SecretRegistry | None = None,
    ) -> None:
        """Read from `scopes`, `store` and `files`. `secrets` defaults to the notebook's."""
        self.scopes = scopes
        self.store = store
        self.notebook = NO_NOTEBOOK
        self.files = files
        self.secrets = secrets or SecretRegistry(scopes.notebook)
        self.graphs: dict[str, ObjectGraph] = {}
        self.cache_digests: dict[str, str] = {}
        self.verified_settings: SettingStates = frozendict()
        self.verified_overrides: Mapping[str, Overrides] = frozendict()
        self._names_digests: dict[str, str] = {}
        self._part_names: dict[str, list[str]] = {}  # those in `graphs`, by variable name

    def compute_digest(self, key: InputKey) -> str:
        """Return the digest of the input `key`."""
        return PROVIDERS[key.kind].compute_digest(key, self)

    def compute_variable_digest(self, variable_name: str) -> str:
        """Return the digest of the variable `variable_name`."""
        return self.compute_digest(make_variable_key(variable_name))

    def compute_aliasing_digest(self, variable_names: Iterable[str]) -> str:
        """Return a digest of which objects the variables `variable_names` share."""
        return compute_aliasing_digest({name: self.get_graph(name) for name in variable_names})

    def compute_fingerprint(self, value: Any) -> str:
        """Return the fingerprint of any `value`."""
        return ObjectGraph(value, self.secrets).fingerprint

    def compute_text_digest(self, text: str | None, secrets_seen: set[str]) -> str:
        """Return the digest of `text` with its secrets masked, and add those to `secrets_seen`."""
        if text is None:
            return UNDEFINED_DIGEST
        return compute_secret_digest(self.secrets.mask_atoms([text], secrets_seen)[0])

    def get_value(self, variable_name: str) -> Any:
        """Return the value that code would get for `variable_name`, without importing anything."""
        return unwrap_hooked(lazy_imports.get_loaded_target(self.scopes.get_value(variable_name)))

    def get_graph(self, variable_name: str) -> ObjectGraph:
        """Return the graph of `variable_name`, traversing its value on first use.

        `variable_name` may also name a part of a variable.
        """
        if is_part_name(variable_name):
            return self._get_part_graph(variable_name)
        if variable_name not in self.graphs:
            for part_name in self._part_names.pop(variable_name, ()):
                self.graphs.pop(part_name, None)  # It would keep a replaced value alive.
            graph = self.graphs[variable_name] = self._build_graph(variable_name)
            # A cached result hides what was read to compute it. An empty cache hides nothing.
            if functions := graph.cached_functions:
                contents = filter(None, map(get_lru_cache_contents, functions))
                cache_graphs = (ObjectGraph(items, self.secrets) for items in contents)
                graph.cache_graphs = sorted(cache_graphs, key=attrgetter("fingerprint"))
                entries = map(list_lru_cache_entries, functions)
                graph.cache_entries = dict(zip(functions, entries, strict=True))
                digests = [cache_graph.fingerprint for cache_graph in graph.cache_graphs]
                self.cache_digests[variable_name] = compute_names_digest(digests) if digests else ""
        return self.graphs[variable_name]

    def get_names_digest(self, scope: str) -> str:
        """Return the digest of the variable names that `scope` had when first asked for."""
        if scope not in self._names_digests:
            self._names_digests[scope] = compute_names_digest(self.scopes.list_names(scope))
        return self._names_digests[scope]

    def with_graphs(self, graphs: dict[str, ObjectGraph]) -> Self:
        """Return a copy in which `graphs` replace the current graphs of their variables."""
        resolver = copy.copy(self)
        resolver.graphs = self.graphs | graphs
        return resolver

    def discard_modules(self, module_names: Collection[str]) -> None:
        """Discard what is memoized about `module_names`, which were reloaded or unloaded."""
        self.graphs = {
            name: graph
            for name, graph in self.graphs.items()
            if not is_part_name(name)
            and split_variable_name(name)[0] not in module_names
            and not lazy_imports.is_proxy(self.scopes.get_value(name))  # It may refer to one.
        }
        self._names_digests = {
            scope: digest
            for scope, digest in self._names_digests.items()
            if scope not in module_names
        }

    def discard_outdated_graph(self, variable_name: str) -> None:
        """Discard the graph of `variable_name` if it describes a lazy import that is now loaded."""
        graph = self.graphs.get(variable_name)
        if graph and lazy_imports.is_proxy(graph.root):
            target = unwrap_hooked(lazy_imports.get_loaded_target(graph.root))
            if target is not graph.root and target is self.get_value(variable_name):
                del self.graphs[variable_name]

    def find_pending_imports(self, inputs: Inputs) -> dict[InputKey, str]:
        """Return the `inputs` that cannot be read until a lazy import is loaded, and its module."""
        pending = {}
        for key, digest in inputs.items():
            kind, name = get_whole_key(key)
            if kind is InputKind.SCOPE_NAMES and lazy_imports.list_pending_submodules(name):
                pending[key] = name
            is_variable = kind is InputKind.VARIABLE or kind is InputKind.FUNCTION_CACHE
            if not is_variable or digest == UNDEFINED_DIGEST:
                continue
            value = self.get_value(name)
            if lazy_imports.is_proxy(value):
                pending[key] = lazy_imports.get_target(value).module
            elif value is UNBOUND and "." in name and name in sys.lazy_modules:
                pending[key] = name
        return pending

    def import_lazy_targets(self, inputs: Inputs) -> None:
        """Import what the lazy imports among `inputs` refer to. Their variables stay unresolved."""
        for key in self.find_pending_imports(inputs):
            if lazy_imports.is_proxy(proxy := self.get_value(get_whole_key(key).name)):
                proxy.resolve()
        for variable_name in select_names(InputKind.VARIABLE, map(get_whole_key, inputs)):
            self.discard_outdated_graph(variable_name)

    def _get_part_graph(self, part_name: str) -> ObjectGraph:
        """Return the graph of `part_name`, without traversing the rest of its variable.

        If the variable has a graph, that keeps the result, since it may describe an earlier state.
        """
        variable_name, selectors = split_part_name(part_name)
        value = self.get_value(variable_name)
        whole = self.graphs.get(variable_name) or self._find_earlier_graph(variable_name, value)
        graphs = whole.part_graphs if whole else self.graphs
        if part_name not in graphs:
            graphs[part_name] = PartGraph(whole.root if whole else value, selectors, self.secrets)
            if not whole:
                self._part_names.setdefault(variable_name, []).append(part_name)
        return graphs[part_name]

    def _find_earlier_graph(self, variable_name: str, value: Any) -> ObjectGraph | None:
        """Return a current graph of `value` that a subclass has kept for `variable_name`."""
        return None

    def _build_graph(self, variable_name: str) -> ObjectGraph:
        """Traverse the value of `variable_name`. A subclass may reuse an earlier graph."""
        return build_input_graph(self.get_value(variable_name), self.secrets)
