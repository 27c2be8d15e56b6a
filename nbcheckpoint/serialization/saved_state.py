"""The `state` field of a manifest, and the names of the files and values that it describes."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from operator import attrgetter
from typing import Any, NamedTuple, Self

JSON_VALUES_FILENAME = "values.json"
VALUES_FILENAME = "values.joblib"  # loads without the inputs
LINKED_FILENAME = "linked.joblib"  # refers to the live inputs, and patches them
DEFINITIONS_FILENAME = "definitions.joblib"  # definitions that the values use, from other cells

# The names of stored values that are not variables.
RESULT_NAME = "<result>"
PATCHES_NAME = "<patches>"
TABLES_NAME = "<tables>"  # node tables: of all mutated inputs in a snapshot, else of ignored ones

# The attribute of `SavedState` for each stored field.
_ATTRIBUTE_NAMES = {
    "assigned": "assigned_variables",
    "changed": "mutated_inputs",
    "unbound": "unbound_variables",
    "lost": "lost_variables",
    "recreated": "recreated_variables",
    "imports": "required_modules",
    "module_roots": "module_roots",
    "imported": "imported_variables",
    "lazy_modules": "lazy_modules",
    "resolved": "resolved_lazy_imports",
    "annotations": "annotation_sources",
    "links": "linked_inputs",
    "loose": "ignored_links",
    "cached": "cache_links",
    "separate": "has_separate_patches",
    "sharing": "aliasing_digest",
    "definitions": "definitions",
    "named": "local_definitions",
    "arrays": "array_indexes",
    "effects": "effects",
    "process": "process_id",
}


class ImportSource(NamedTuple):
    """The `module`, or its `attribute`, that an import statement bound to a variable."""

    module: str
    attribute: str | None = None

    @classmethod
    def from_json(cls, fields: Sequence[str]) -> Self:
        """Create the source from `fields`, which are a module and an optional attribute."""
        return cls(*fields)

    def to_json(self) -> list[str]:
        """Return the stored form, which `from_json` takes."""
        return [self.module] if self.attribute is None else [self.module, self.attribute]

    def import_value(self) -> Any:
        """Import the module, and return it or its attribute, which may be a submodule."""
        if self.attribute is None:
            return import_module(self.module)
        return getattr(__import__(self.module, fromlist=[self.attribute]), self.attribute)


class NodeLocation(NamedTuple):
    """The node at `node_index` in the graph of the input `variable_name`."""

    variable_name: str
    node_index: int


class GraphStructure(NamedTuple):
    """The result of `ObjectGraph.compute_structure_digest`, and the graph's number of nodes."""

    digest: str
    node_count: int


class DefinitionRecord(NamedTuple):
    """A function or class of the notebook that the stored values use.

    Attributes:
        fingerprint: Its fingerprint. Empty if the checkpoint is only loaded by hits.
        location: Where an input contained it, if any did.
    """

    fingerprint: str
    location: NodeLocation | None


@dataclass
class SavedState:
    """What a checkpoint's files contain, and how they refer to the live process.

    Attributes:
        assigned_variables: The variables that the run assigned, other than imports.
        mutated_inputs: The inputs that it changed in place.
        unbound_variables: The variables that it deleted. Format 3 also lists closed handles.
        lost_variables: The variables that could not be saved, even for a hit.
        recreated_variables: The fingerprint of each of those that a hit creates again.
        required_modules: The modules to import before loading.
        module_roots: The `sys.path` entries of the local modules that the values use.
        imported_variables: The variables that are restored by an import.
        lazy_modules: The modules that the run imported lazily.
        resolved_lazy_imports: The variables with earlier lazy imports that the run resolved.
        annotation_sources: Statements that set the notebook's variable annotations.
        linked_inputs: The inputs whose nodes form the node table of `LINKED_FILENAME`.
        ignored_links: The ignored inputs that follow them in that table. The structure is None
            if the table has only the input's root.
        cache_links: The inputs whose `cache_graphs` end that table, with their fingerprints.
        has_separate_patches: Whether `LINKED_FILENAME` has only patches, so that a hit also loads
            `VALUES_FILENAME`.
        aliasing_digest: The objects and memory that the linked inputs share.
        definitions: The notebook's functions and classes that the values use.
        local_definitions: By `module:name`, each function or class of a local module that an input
            contained. After a reload of the module, an import would yield another object.
        array_indexes: By filename, the indexes of the file's out-of-band arrays in the manifest.
        effects: The stored form of the run's effects on the process.
        process_id: A random identifier of the kernel that wrote the checkpoint.
    """

    assigned_variables: list[str] = field(default_factory=list)
    mutated_inputs: list[str] = field(default_factory=list)
    unbound_variables: list[str] = field(default_factory=list)
    lost_variables: list[str] = field(default_factory=list)
    recreated_variables: dict[str, str] = field(default_factory=dict)
    required_modules: list[str] = field(default_factory=list)
    module_roots: list[str] = field(default_factory=list)
    imported_variables: dict[str, ImportSource] = field(default_factory=dict)
    lazy_modules: list[str] = field(default_factory=list)
    resolved_lazy_imports: list[str] = field(default_factory=list)
    annotation_sources: list[str] = field(default_factory=list)
    linked_inputs: list[str] = field(default_factory=list)
    ignored_links: dict[str, GraphStructure | None] = field(default_factory=dict)
    cache_links: dict[str, list[str]] = field(default_factory=dict)
    has_separate_patches: bool = False
    aliasing_digest: str = ""
    definitions: dict[str, DefinitionRecord] = field(default_factory=dict)
    local_definitions: dict[str, NodeLocation] = field(default_factory=dict)
    array_indexes: dict[str, list[int]] = field(default_factory=dict)
    effects: dict[str, Any] = field(default_factory=dict)
    process_id: str = ""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Create the state from the stored `fields`. An absent field has its default value."""
        state = cls(**{_ATTRIBUTE_NAMES.get(name, name): value for name, value in fields.items()})
        if imported := fields.get("imported"):
            state.imported_variables = {
                name: ImportSource.from_json(source) for name, source in imported.items()
            }
        if ignored_links := fields.get("loose"):
            state.ignored_links = {
                name: GraphStructure(*structure) if structure else None
                for name, structure in ignored_links.items()
            }
        if definitions := fields.get("definitions"):
            state.definitions = {
                name: DefinitionRecord(fingerprint, NodeLocation(*location) if location else None)
                for name, (fingerprint, *location) in definitions.items()
            }
        if local_definitions := fields.get("named"):
            state.local_definitions = {
                name: NodeLocation(*location) for name, location in local_definitions.items()
            }
        return state

    def to_json(self) -> dict[str, Any]:
        """Return all stored fields. They share their lists and dicts with this object."""
        fields = dict(zip(_ATTRIBUTE_NAMES, _get_stored_attributes(self), strict=True))
        fields["imported"] = {
            name: source.to_json() for name, source in self.imported_variables.items()
        }
        fields["loose"] = {
            name: list(structure or ()) for name, structure in self.ignored_links.items()
        }
        fields["definitions"] = {
            name: [record.fingerprint, *(record.location or ())]
            for name, record in self.definitions.items()
        }
        fields["named"] = {
            name: list(location) for name, location in self.local_definitions.items()
        }
        return fields

    def list_missing_variables(self, skipped_variables: Container[str]) -> list[str]:
        """Return the variables that a hit would leave unbound, other than `skipped_variables`."""
        return [
            name
            for name in self.lost_variables
            if name not in self.recreated_variables and name not in skipped_variables
        ]

    def to_call_json(self) -> dict[str, Any]:
        """Return the stored fields that differ from those of a call that only returned a value."""
        if self == _RESULT_ONLY_STATE:  # The most common case needs no conversion.
            return {}
        fields = self.to_json()
        return {name: value for name, value in fields.items() if value != _RESULT_ONLY_JSON[name]}


_get_stored_attributes = attrgetter(*_ATTRIBUTE_NAMES.values())
_RESULT_ONLY_STATE = SavedState(assigned_variables=[RESULT_NAME])
_RESULT_ONLY_JSON = _RESULT_ONLY_STATE.to_json()
# Keys of `to_call_json`: those that describe side effects, and those that a result alone can need.
CALL_EFFECT_FIELDS = frozenset({"assigned", "changed", "unbound", "imported", "effects"})
CALL_RESULT_FIELDS = frozenset({"definitions", "module_roots"})
