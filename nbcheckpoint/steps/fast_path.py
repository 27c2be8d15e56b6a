"""Fast paths for consecutive calls of a step whose inputs differ only in their arguments.

`CachedValidation` replaces the validation of a hit, and `FastPath` replaces the tracker of a miss
and, for a plain result, its capture. Each falls back to the general code unless all of its
conditions hold.
"""

import json
import pickle
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple, Self

from nbcheckpoint._cpython import get_environment_snapshot
from nbcheckpoint.serialization.containers import (
    encode_json_values,
    find_json_containers,
    flatten_tree,
)
from nbcheckpoint.serialization.nan_identity import contains_nan
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.pickler import is_definition
from nbcheckpoint.serialization.saved_state import (
    JSON_VALUES_FILENAME,
    RESULT_NAME,
    VALUES_FILENAME,
)
from nbcheckpoint.serialization.scopes import UNBOUND, split_variable_name
from nbcheckpoint.serialization.secret_inference import MIN_SECRET_LENGTH, infer_result_secrets
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.steps.execution import CallExecution
from nbcheckpoint.steps.resolver import CallInputResolver
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.storage.writer import CheckpointData
from nbcheckpoint.tracking.external_clock import has_date_query
from nbcheckpoint.tracking.hooks import unwrap_hooked
from nbcheckpoint.tracking.inputs import (
    ALIASING_KEY,
    InputKind,
    Inputs,
    make_variable_key,
    parse_inputs,
)
from nbcheckpoint.tracking.library_values import ValueMonitor
from nbcheckpoint.tracking.narrowing import list_graph_names
from nbcheckpoint.tracking.process import ProcessEffects
from nbcheckpoint.tracking.random_queries import has_random_query
from nbcheckpoint.tracking.setting_tracker import SettingMonitor
from nbcheckpoint.tracking.statement_tracker import get_history_length
from nbcheckpoint.tracking.tracker import Dependencies

# The kinds of input that cannot change while the shallow state of every variable is unchanged.
_STABLE_INPUT_KINDS = frozenset(
    {InputKind.VARIABLE, InputKind.PACKAGE, InputKind.ALIASING, InputKind.OCCURRENCE}
    | {InputKind.PART, InputKind.ARGUMENT_PATH}
)
# The monitors, the environment and the length of the history reveal changes of the other kinds.
_HISTORY_INPUT_KINDS = frozenset(
    {InputKind.LIBRARY_STATEMENTS, InputKind.LIBRARY_ENVIRONMENT, InputKind.NATIVE_SEEDS}
    | {InputKind.UNCONFIGURED_PACKAGES}
)
_ENVIRONMENT_INPUT_KINDS = frozenset({InputKind.ENVIRONMENT, InputKind.LIBRARY_ENVIRONMENT})
_CACHEABLE_INPUT_KINDS = _STABLE_INPUT_KINDS.union(
    _HISTORY_INPUT_KINDS, _ENVIRONMENT_INPUT_KINDS, {InputKind.SETTING, InputKind.LIBRARY_VALUES}
)
# A pickle of these types names no module. A token of type `tuple` represents a container.
_BUILTIN_TOKEN_TYPES = frozenset({type(None), bool, int, float, str, bytes, tuple})
_PICKLE_PROTOCOL = 5
_MAX_TESTED_STRINGS = 100  # Among more strings, a tracker finds the file names faster.

# All that a tracker asks a graph about the world outside its value.
_get_graph_dependencies = attrgetter(
    *("read_references", "assigned_variables", "import_references", "package_modules"),
    *("file_paths", "code_strings", "unknown_opcodes", "clock_code", "cached_functions"),
)

# The result of `_get_graph_dependencies` for each argument of a call, by variable name.
type _ArgumentDependencies = dict[str, tuple[set[Any], ...]]


class _Aliasing(NamedTuple):
    """The aliasing `digest` of a call's arguments and of the variables and parts `graph_names`."""

    graph_names: list[str]
    digest: str
    has_isolated_arguments: bool


class CachedValidation:
    """A successful validation of a manifest's inputs, which identity comparisons can repeat.

    Attributes:
        graphs: The graph of each variable of the manifest. Each has a shallow state.
    """

    def __init__(
        self,
        graphs: dict[str, ObjectGraph],
        settings: SettingMonitor | None,
        values: ValueMonitor | None,
        history_length: int | None,
        aliasing: _Aliasing,
        environment: dict[str, str] | None,
    ) -> None:
        self._environment = environment
        self._aliasing = aliasing
        self._history_length = history_length
        self.graphs = graphs
        self._settings = settings
        self._values = values
        self._bindings = [(*split_variable_name(name), graph) for name, graph in graphs.items()]

    @classmethod
    def from_manifest(cls, manifest: Manifest, resolver: CallInputResolver) -> Self | None:
        """Cache that the inputs of `manifest` have just been found to match `resolver`.

        Returns:
            None unless all inputs are small variables, packages, settings or the environment.
        """
        graphs = {}
        for variable_name in manifest.variables_read:
            graph = resolver.graphs.get(variable_name)
            if not (graph and graph.has_shallow_state):
                return None
            graphs[variable_name] = graph
        inputs = parse_inputs(manifest.inputs)
        if any(key.kind not in _CACHEABLE_INPUT_KINDS for key in inputs):
            return None
        history_length = None
        if any(key.kind in _HISTORY_INPUT_KINDS for key in inputs):
            history_length = get_history_length(resolver.scopes.notebook)
        environment = None
        if any(key.kind in _ENVIRONMENT_INPUT_KINDS for key in inputs):
            environment = get_environment_snapshot()
        values = ValueMonitor.from_keys(inputs, resolver.secrets)
        aliasing = _Aliasing(
            list_graph_names(inputs),
            inputs.get(ALIASING_KEY, ""),
            resolver.are_arguments_isolated(),
        )
        settings = SettingMonitor.from_keys(inputs)
        return cls(graphs, settings, values, history_length, aliasing, environment)

    def revalidate(self, resolver: CallInputResolver) -> bool:
        """Return whether the inputs still match for the current call of `resolver`."""
        if not self.is_state_unchanged(resolver):
            return False
        graph_names, digest, has_isolated_arguments = self._aliasing
        if has_isolated_arguments and resolver.are_arguments_isolated():
            return True
        return resolver.compute_aliasing_digest(graph_names) == digest

    def is_state_unchanged(self, resolver: CallInputResolver) -> bool:
        """Return whether all inputs but the aliasing still match in `resolver`.

        If so, the graphs of the variables are added to `resolver`.
        """
        get_namespace = resolver.scopes.get_namespace
        for scope, name, graph in self._bindings:
            value = get_namespace(scope).get(name, UNBOUND)
            if value is not graph.root and unwrap_hooked(value) is not graph.root:
                return False
            if graph.nodes and not graph.is_shallow_state_unchanged():
                return False
        length = self._history_length
        if length is not None and length != get_history_length(resolver.scopes.notebook):
            return False
        if self._environment is not None and self._environment is not get_environment_snapshot():
            return False
        if settings := self._settings:
            if not settings.is_unchanged():
                return False
            resolver.verified_settings = settings.states
        if values := self._values:
            if not values.is_unchanged():
                return False
            resolver.verified_overrides = values.overrides
        resolver.graphs |= self.graphs
        return True


class _DependencyTemplate(NamedTuple):
    """What the tracker reported for a call whose arguments had `argument_dependencies`."""

    argument_dependencies: _ArgumentDependencies
    graphs: dict[str, ObjectGraph]  # of the other variables; these copies report no mutation
    inputs: Inputs
    untracked_resources: list[str]


class CallTemplate(NamedTuple):
    """The reusable parts of a fully tracked call that only read variables.

    Attributes:
        argument_modules: The modules of the arguments' types, whose settings the call could read.
        manifest: If its arguments were isolated, the manifest for a call with a plain result.
        dependencies: What it read, unless a variable was narrowed or an argument contains code.
        file_name_candidates: The strings in the variables that could name a file.
        inferred_secrets: The secrets in the code, the variables and the environment.
    """

    validation: CachedValidation
    argument_modules: list[str]
    manifest: Manifest | None
    dependencies: _DependencyTemplate | None
    file_name_candidates: set[str]
    inferred_secrets: set[str]

    @classmethod
    def from_execution(
        cls, execution: CallExecution, manifest: Manifest, dependencies: Dependencies
    ) -> Self | None:
        """Return the template of `execution`, with `manifest` and `dependencies`, if it has one."""
        tracker, resolver = execution.tracker, execution.resolver
        if execution.request.options.ignore or _has_constant_arguments(resolver):
            return None
        if tracker.has_random_sql():  # No event would show that a later call needs a number.
            return None
        has_effects = dependencies.effects != ProcessEffects()
        if has_effects or not (tracker.is_read_only and execution.has_no_events()):
            return None
        validation = CachedValidation.from_manifest(manifest, resolver)
        if validation is None:
            return None
        dependency_template = None
        argument_dependencies = _collect_argument_dependencies(resolver)
        if argument_dependencies is not None and not dependencies.narrowed_values:
            dependency_template = _DependencyTemplate(
                argument_dependencies,
                {name: graph.copy_without_tracking() for name, graph in validation.graphs.items()},
                dependencies.inputs,
                dependencies.untracked_resources,
            )
        return cls(
            validation,
            _list_argument_modules(resolver),
            replace(manifest, state={}) if resolver.are_arguments_isolated() else None,
            dependency_template,
            tracker.get_file_name_candidates(validation.graphs),
            resolver.secrets.inferred_secrets,
        )

    def is_applicable(self, resolver: CallInputResolver) -> bool:
        """Return whether the call of `resolver`, which has not run, can reach only what this did.

        If so, `resolver` has the graphs of all those variables.
        """
        arguments = resolver.scopes.arguments.values()
        if _has_constant_arguments(resolver) or has_date_query(arguments):
            return False
        if has_random_query(arguments):
            return False
        if _list_argument_modules(resolver) != self.argument_modules:
            return False
        is_tree = resolver.argument_containers is not None
        if not (is_tree or self.has_same_argument_dependencies(resolver)):
            return False
        return self.validation.is_state_unchanged(resolver)

    def has_same_argument_dependencies(self, resolver: CallInputResolver) -> bool:
        """Return whether `dependencies` also describes a call with the arguments of `resolver`."""
        return self.dependencies is not None and (
            self.dependencies.argument_dependencies == _collect_argument_dependencies(resolver)
        )


class EncodedCall(NamedTuple):
    """A finished call in the form that the store takes."""

    manifest: Manifest
    data: CheckpointData


class FastPath:
    """The replacement of the tracker, and of the capture, for a call that behaves like `template`.

    Create it before the call runs, and after the template's `is_applicable(resolver)` returned
    True. After the run, its other methods may be used only if `matches_template` returns True.
    """

    def __init__(self, template: CallTemplate, resolver: CallInputResolver) -> None:
        self._template = template
        self._resolver = resolver
        # These are traversed now, so that a full capture can still find the call's mutations.
        mutable_arguments = resolver.varying_arguments if resolver.argument_containers else ()
        self._argument_graphs = [resolver.get_graph(name) for name in mutable_arguments]

    def matches_template(self, execution: CallExecution) -> bool:
        """Return whether the finished `execution` has touched nothing but its arguments."""
        template, resolver = self._template, self._resolver
        return (
            execution.has_no_events()
            and template.validation.is_state_unchanged(resolver)
            and not any(map(resolver.files.is_existing_path, template.file_name_candidates))
        )

    def encode_plain_call(self, result: Any) -> EncodedCall | None:
        """Encode the call, which returned `result`, or return None if it needs a capture."""
        template, resolver = self._template, self._resolver
        if template.manifest is None or resolver.argument_containers is None:
            return None
        encoded_result = _encode_small_result(result)
        if encoded_result is None:
            return None
        filename, content, result_containers = encoded_result
        strings = [token for token in resolver.argument_tokens if type(token) is str]
        if (
            any(graph.find_mutations() for graph in self._argument_graphs)
            or resolver.may_have_aliases(result_containers)
            or any(map(resolver.files.is_existing_path, set(strings)))
        ):
            return None
        secrets = resolver.collect_secrets()
        # An escape sequence in the JSON could hide a secret from the scan.
        may_hide_secret = secrets.sources and filename == JSON_VALUES_FILENAME and b"\\" in content
        if (
            may_hide_secret
            or any(secret in string for secret in secrets.external_secrets for string in strings)
            or secrets.scan_buffer(content, include_utf32=False)
            or self._has_inferred_secret(secrets, content, strings)
            or infer_result_secrets(template.manifest.name, result)
        ):
            return None
        manifest = Manifest(**vars(template.manifest))  # a shallow copy; `copy.copy` is slower
        return EncodedCall(manifest, CheckpointData({filename: [content]}))

    def derive_dependencies(self) -> Dependencies | None:
        """Return what a tracker would report for the call, or None if only a tracker can tell."""
        resolver = self._resolver
        template = self._template.dependencies
        if not (template and self._template.has_same_argument_dependencies(resolver)):
            return None
        argument_graphs = {name: resolver.get_graph(name) for name in resolver.varying_arguments}
        strings = set[str]().union(
            *(graph.code_strings | graph.get_short_strings() for graph in argument_graphs.values())
        )
        if len(strings) > _MAX_TESTED_STRINGS or any(map(resolver.files.is_existing_path, strings)):
            return None
        graphs = argument_graphs | template.graphs
        inputs = template.inputs | {ALIASING_KEY: resolver.compute_aliasing_digest(graphs)}
        for name in argument_graphs:
            inputs[make_variable_key(name)] = resolver.compute_variable_digest(name)
        return Dependencies(
            graphs, {}, inputs=inputs, untracked_resources=template.untracked_resources
        )

    def _has_inferred_secret(
        self, secrets: SecretRegistry, content: bytes, argument_strings: list[str]
    ) -> bool:
        """Return whether the encoded result `content` has a secret that a capture would encrypt."""
        secrets.infer_from_text(content)
        secrets.inferred_secrets |= self._template.inferred_secrets
        # Most results contain no argument, and inference costs more than this search.
        if any(
            string[-MIN_SECRET_LENGTH:].encode(errors="replace") in content
            for string in argument_strings
            if len(string) >= MIN_SECRET_LENGTH
        ):
            secrets.infer_from_variables(self._resolver.original_arguments)
        return bool(secrets.inferred_secrets) and (
            bool(secrets.find_inferred_secrets(content, include_utf32=False))
            or any(json.dumps(text)[1:-1].encode() in content for text in secrets.inferred_secrets)
        )


def _has_constant_arguments(resolver: CallInputResolver) -> bool:
    """Return whether `resolver` hashes an argument other than the function once for many calls."""
    return len(resolver.varying_arguments) + 1 < len(resolver.scopes.arguments)


def _list_argument_modules(resolver: CallInputResolver) -> list[str]:
    return [type(value).__module__ for value in resolver.scopes.arguments.values()]


def _collect_argument_dependencies(resolver: CallInputResolver) -> _ArgumentDependencies | None:
    """Return all through which the arguments of `resolver` can lead a tracker to other inputs.

    Return None if an argument contains the user's code or a secret, or cannot be read.
    """
    dependencies = {}
    for name in resolver.varying_arguments:
        graph = resolver.get_graph(name)
        if (
            graph.unreadable_reason
            or graph.masked_secrets
            or is_definition(graph.root)
            or any(is_definition(node) for node, _ in graph.list_adapted_nodes())
        ):
            return None
        dependencies[name] = _get_graph_dependencies(graph)
    return dependencies


def _encode_small_result(result: Any) -> tuple[str, bytes, list[Any]] | None:
    """Return the filename, the file content and the mutable containers of `result`.

    Return None unless `result` is a small tree of built-in values.
    """
    containers = find_json_containers(result)
    if containers is not None:
        return JSON_VALUES_FILENAME, encode_json_values({RESULT_NAME: result}), containers
    if tree := flatten_tree(result):
        tokens, containers = tree
        if _BUILTIN_TOKEN_TYPES.issuperset(map(type, tokens)):
            content = pickle.dumps({RESULT_NAME: result}, _PICKLE_PROTOCOL)
            return None if contains_nan([content]) else (VALUES_FILENAME, content, containers)
    return None
