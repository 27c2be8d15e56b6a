"""The global random generators: whether each was seeded, and whether a run drew from it."""

import json
import linecache
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import xxhash

from nbcheckpoint._cpython import read_numpy_rng_memory, read_python_rng_memory
from nbcheckpoint.serialization.scopes import list_local_module_files
from nbcheckpoint.tracking.device_generators import (
    DEVICE_BACKENDS,
    get_device_states,
    has_pending_seed,
    set_device_states,
)
from nbcheckpoint.tracking.dispatcher import ProcessSubscription, Subscription, subscribe
from nbcheckpoint.tracking.hooks import CallOrigin, Hook, HookedCall, get_call_origin, unwrap_hooked
from nbcheckpoint.tracking.import_draws import skip_import_draws
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs
lazy from nbcheckpoint.tracking.entropy import is_entropy_irrelevant

# The JSON-serializable state of each generator, by its name in `GENERATORS`.
type RandomStates = dict[str, Any]

UNSEEDED_DIGEST = "unseeded"
_SEED_ALL_PATTERN = r"\b(set_seeds?|seed_everything|set_random_seed|seed_all)\("
_MAX_UNSEEDED_STATES = 64
_KERAS_MODULE = "keras.src.random.seed_generator"

# NumPy's `get_state` takes longer than a small call of a step, so its last result is cached, keyed
# by the bit generator's memory. That memory excludes the spare value of a normal draw.
_numpy_state_cache: tuple[bytes, Any] = (b"", None)
# The same for `random.getstate`, which creates 625 integers.
_python_state_cache: tuple[object, Any] = (None, None)


def _get_python_state() -> Any:
    global _python_state_cache
    memory = read_python_rng_memory()
    cached_memory, state = _python_state_cache
    if memory != cached_memory:
        state = unwrap_hooked(random.getstate)()
        if memory == read_python_rng_memory():  # Otherwise another thread has drawn in between.
            _python_state_cache = memory, state
    return state


def _set_python_state(state: Any) -> None:
    version, internal_state, spare_gaussian = state
    unwrap_hooked(random.setstate)((version, tuple(internal_state), spare_gaussian))


def _get_numpy_state() -> Any:
    global _numpy_state_cache
    module = sys.modules["numpy.random"]
    bit_generator = module.get_bit_generator()
    is_cacheable = type(bit_generator) is module.MT19937
    memory = read_numpy_rng_memory(bit_generator) if is_cacheable else b""
    cached_memory, state = _numpy_state_cache
    if not memory or memory != cached_memory or state["has_gauss"]:
        state = _convert_arrays_to_lists(unwrap_hooked(module.get_state)(legacy=False))
        _numpy_state_cache = memory, state
    return state


def _set_numpy_state(state: Any) -> None:
    unwrap_hooked(import_module("numpy.random").set_state)(state)
    _clear_numpy_state_cache()


def _clear_numpy_state_cache() -> None:
    global _numpy_state_cache
    _numpy_state_cache = b"", None


def _convert_arrays_to_lists(state: Any) -> Any:
    if type(state) is dict:
        return {key: _convert_arrays_to_lists(item) for key, item in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _get_torch_state() -> list[str]:
    return [sys.modules["torch"].default_generator.get_state().numpy().tobytes().hex()]


def _set_torch_state(states: list[str]) -> None:
    torch = import_module("torch")
    cpu_state, *device_states = states  # Formats 1 to 3 store the devices' states here too.
    state_tensor = torch.frombuffer(bytearray.fromhex(cpu_state), dtype=torch.uint8)
    torch.default_generator.set_state(state_tensor)
    set_device_states(device_states)


def _has_explicit_torch_seed() -> bool:
    # A seed that torch chose itself has 53 bits or more.
    return bool(sys.modules["torch"].initial_seed() < 2**32)


def _get_keras_state() -> list[int]:
    """Return the state of Keras's global `SeedGenerator`, which it creates for the first draw."""
    module = sys.modules.get(_KERAS_MODULE)
    name = getattr(module, "GLOBAL_SEED_GENERATOR", None)
    generator = module and name and module.global_state.get_global_attribute(name)
    return generator.state.numpy().tolist() if generator else []


def _set_keras_state(state: list[int]) -> None:
    module = import_module(_KERAS_MODULE)
    generator = None
    if state:
        generator = module.SeedGenerator(0)
        generator.state.assign(state)
    module.global_state.set_global_attribute(module.GLOBAL_SEED_GENERATOR, generator)


def _qualify_for_devices(*names: str) -> tuple[str, ...]:
    return tuple(f"{backend}.{name}" for backend in DEVICE_BACKENDS for name in names)


def _compute_state_digest(state: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(state).encode())


@dataclass(kw_only=True)
class GlobalGenerator:
    """A library's global random generator, and what is known about its seeding.

    Attributes:
        seed_functions, state_setters, state_getters, seed_getters: The names of the functions of
            `module` with these roles.
        seeding_pattern: Matches source code that seeds it, for code that ran before the hooks.
        has_explicit_seed: Infers from the generator itself that it was seeded.
        was_seeded: Seeding was observed, or found in source code.
        seed_digest: The digest of the state that it was last seeded or set to.
        unseeded_digests: The digests of recent states that code read while it was unseeded.
    """

    module: str
    get_state: Callable[[], Any]
    set_state: Callable[[Any], None]
    seed_functions: tuple[str, ...]
    state_setters: tuple[str, ...]
    state_getters: tuple[str, ...]
    seed_getters: tuple[str, ...] = ()
    seeding_pattern: str
    has_explicit_seed: Callable[[], bool] = lambda: False
    was_seeded: bool = False
    seed_digest: str = ""
    unseeded_digests: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_UNSEEDED_STATES))

    @property
    def is_imported(self) -> bool:
        """Whether the generator's module is imported."""
        return self.module in sys.modules

    def is_seeded(self) -> bool:
        """Return whether the generator's sequence is reproducible."""
        return self.module in sys.modules and (self.was_seeded or self.has_explicit_seed())

    def get_state_if_imported(self) -> Any:
        """Return the current state, or None if the module is not imported."""
        return self.get_state() if self.module in sys.modules else None

    def compute_state_digest(self) -> str:
        """Return the digest of the current state, or `UNSEEDED_DIGEST`."""
        return _compute_state_digest(self.get_state()) if self.is_seeded() else UNSEEDED_DIGEST

    def compute_seed_digest(self) -> str:
        """Return the digest of the last seed, or `UNSEEDED_DIGEST`."""
        if not self.is_seeded():
            return UNSEEDED_DIGEST
        self.seed_digest = self.seed_digest or self.compute_state_digest()
        return self.seed_digest

    def create_seeding_hooks(self) -> list[Hook]:
        """Return the hooks that keep `was_seeded` and `seed_digest` up to date."""
        observers = (
            (self.seed_functions, self._handle_seed),
            (self.state_setters, self._handle_set_state),
            (self.state_getters, self._handle_get_state),
        )
        return [
            Hook(self.module, name, observer, is_after=True)
            for names, observer in observers
            for name in names
        ]

    def _handle_seed(self, call: HookedCall) -> None:
        arguments = *call.arguments, *call.keywords.values()
        self.was_seeded = any(argument is not None for argument in arguments)
        self.seed_digest = self.compute_state_digest()

    def _handle_get_state(self, _: HookedCall) -> None:
        if not self.is_seeded():
            self.unseeded_digests.append(_compute_state_digest(self.get_state()))

    def _handle_set_state(self, _: HookedCall) -> None:
        """Count this as seeding, unless a library is restoring an unseeded state that it read."""
        _clear_numpy_state_cache()
        self.seed_digest = _compute_state_digest(self.get_state())
        self.was_seeded = self.seed_digest not in self.unseeded_digests


GENERATORS: dict[str, GlobalGenerator] = {
    "random": GlobalGenerator(
        module="random",
        get_state=_get_python_state,
        set_state=_set_python_state,
        seed_functions=("seed",),
        state_setters=("setstate",),
        state_getters=("getstate",),
        seeding_pattern=r"(?<![\w.])(\w+\.)?(seed|setstate)\([^)]|from random import .*\bseed\b",
    ),
    "numpy": GlobalGenerator(
        module="numpy.random",
        get_state=_get_numpy_state,
        set_state=_set_numpy_state,
        seed_functions=("seed",),
        state_setters=("set_state", "set_bit_generator"),
        state_getters=("get_state",),
        seeding_pattern=r"\b(set_state|set_bit_generator)\(",
        has_explicit_seed=lambda: sys.modules["numpy.random"].get_bit_generator().seed_seq is None,
    ),
    "torch": GlobalGenerator(
        module="torch",
        get_state=_get_torch_state,
        set_state=_set_torch_state,
        seed_functions=("manual_seed", "random.manual_seed"),
        state_setters=("set_rng_state", "random.set_rng_state"),
        state_getters=("get_rng_state", "random.get_rng_state"),
        seed_getters=("initial_seed", "random.initial_seed"),
        seeding_pattern=r"\b(torch\.(random\.)?manual_seed|set_rng_state)\(",
        has_explicit_seed=_has_explicit_torch_seed,
    ),
    "torch.accelerator": GlobalGenerator(
        module="torch",
        get_state=lambda: get_device_states(is_seeded=GENERATORS["torch.accelerator"].is_seeded()),
        set_state=set_device_states,
        seed_functions=_qualify_for_devices("manual_seed", "manual_seed_all"),
        state_setters=_qualify_for_devices("set_rng_state", "set_rng_state_all"),
        state_getters=_qualify_for_devices("get_rng_state", "get_rng_state_all"),
        seed_getters=_qualify_for_devices("initial_seed"),
        seeding_pattern=r"\b(torch\.(\w+\.)?manual_seed(_all)?|set_rng_state(_all)?)\(",
        has_explicit_seed=lambda: _has_explicit_torch_seed() or has_pending_seed(),
    ),
    "keras": GlobalGenerator(
        module="keras",
        get_state=_get_keras_state,
        set_state=_set_keras_state,
        seed_functions=("utils.set_random_seed",),
        state_setters=(),
        state_getters=(),
        seeding_pattern=r"\bset_random_seed\(",
        has_explicit_seed=lambda: GENERATORS["random"].is_seeded(),  # It draws its seed from that.
    ),
}


def track_seeding(earlier_code: Iterable[str]) -> ProcessSubscription:
    """Observe which generators are seeded, until the result is closed.

    Args:
        earlier_code: Source code that has already run. It is searched for seeding, and so are the
            imported local modules.
    """
    lines = (line for path in list_local_module_files() for line in linecache.getlines(path))
    # Every pattern contains one of these words, which are much faster to search for.
    source = "\n".join(
        [*earlier_code, *(line for line in lines if "seed" in line or "set" in line)]
    )
    hooks = []
    for generator in GENERATORS.values():
        if re.search(f"{generator.seeding_pattern}|{_SEED_ALL_PATTERN}", source):
            generator.was_seeded = True
        generator.compute_seed_digest()  # The current state substitutes for the unknown seed.
        hooks += generator.create_seeding_hooks()
    return subscribe(hooks)


class RandomUsage(NamedTuple):
    """The generators that a run drew from, as `inputs`, and the seeded ones' `final_states`."""

    inputs: Inputs
    final_states: RandomStates


# Without a `seed` keyword, these draw from a generator that their library keeps to itself.
_PRIVATE_GENERATOR_FUNCTIONS = {
    "polars": ["DataFrame.sample", "Expr.sample", "Expr.shuffle"],
    "cv2": ["randu", "randn", "randShuffle", "kmeans", "grabCut"],
    "faker.proxy": ["Faker.__getattr__"],
}


class _InitialState(NamedTuple):
    state: Any
    is_seeded: bool


class RandomStateTracker:
    """Tracks one run's use of the global generators, from the moment of its creation."""

    def __init__(self) -> None:
        self.has_read_entropy = False  # as a new unseeded generator and `uuid4` do
        self.drawing_packages: set[str] = set()  # those whose private generator was used
        self._initial: dict[str, _InitialState] = {}
        self._drew_before_seeding: dict[str, bool] = {}  # for each generator that the run seeded
        self._inspected: set[str] = set()  # the generators whose initial state user code read
        self.record_initial_states()

    def record_initial_states(self) -> None:
        """Take the current states as those from which the run starts."""
        for name in GENERATORS:
            self._record_initial_state(name)

    def await_imports(self, subscription: Subscription) -> None:
        """Record the initial state of each generator that is imported during `subscription`."""
        for name, generator in GENERATORS.items():
            if generator.module not in sys.modules:
                callback = partial(self._record_initial_state, name)
                subscription.call_after_import(generator.module, callback)

    def create_hooks(self) -> list[Hook]:
        """Return the hooks for the functions that seed a generator or read its state."""
        entropy_hooks = [
            Hook("os", "urandom", self._handle_entropy_read, includes_imports=True),
            Hook("random", "_urandom", self._handle_entropy_read),  # also `secrets` and NumPy
            Hook("random", "Random.seed", self._handle_instance_seed),
            *(
                Hook(module, name, partial(self._handle_private_draw, module))
                for module, names in _PRIVATE_GENERATOR_FUNCTIONS.items()
                for name in names
            ),
        ]
        return entropy_hooks + [
            Hook(generator.module, function, partial(observer, name))
            for name, generator in GENERATORS.items()
            for functions, observer in (
                ((*generator.seed_functions, *generator.state_setters), self._handle_seed),
                ((*generator.state_getters, *generator.seed_getters), self._handle_inspection),
            )
            for function in functions
        ]

    def select_drawing_packages(self, packages: Iterable[str]) -> list[str]:
        """Return the packages seen to draw, and those of `packages` whose draws cannot be seen."""
        unobserved = set(packages).difference(_PRIVATE_GENERATOR_FUNCTIONS)
        return sorted(unobserved | self.drawing_packages)

    def get_initial_states(self) -> RandomStates:
        """Return the initial state of each imported generator."""
        return {name: state for name, (state, _) in self._initial.items() if state is not None}

    def collect_usage(self) -> RandomUsage:
        """Return what the run has done with the generators so far."""
        usage = RandomUsage({}, {})
        for name, generator in GENERATORS.items():
            initial_state, was_seeded = self._initial[name]
            state = generator.get_state_if_imported()
            has_changed = state is not initial_state and state != initial_state
            if has_changed and not was_seeded and not generator.is_seeded():
                has_changed = state != skip_import_draws(initial_state)
            if self._drew_before_seeding.get(name, has_changed) or name in self._inspected:
                digest = _compute_state_digest(initial_state) if was_seeded else UNSEEDED_DIGEST
                usage.inputs[InputKey(InputKind.RANDOM_STATE, name)] = digest
            if (name in self._drew_before_seeding or has_changed) and generator.is_seeded():
                usage.final_states[name] = state
        return usage

    def _record_initial_state(self, name: str) -> None:
        generator = GENERATORS[name]
        state = generator.get_state_if_imported()
        self._initial[name] = _InitialState(state, state is not None and generator.is_seeded())

    def _handle_entropy_read(self, call: HookedCall) -> None:
        if self.has_read_entropy or get_call_origin(call.caller) is CallOrigin.INFRASTRUCTURE:
            return
        if not is_entropy_irrelevant(call.caller):
            self.has_read_entropy = True

    def _handle_private_draw(self, module: str, call: HookedCall) -> None:
        if call.keywords.get("seed") is None:
            self.drawing_packages.add(module.partition(".")[0])
            self._handle_entropy_read(call)

    def _handle_instance_seed(self, call: HookedCall) -> None:
        if all(value is None for value in (*call.arguments[1:], *call.keywords.values())):
            self._handle_entropy_read(call)

    def _handle_seed(self, name: str, call: HookedCall) -> None:
        if all(value is None for value in (*call.arguments, *call.keywords.values())):
            self._handle_entropy_read(call)
        if name not in self._drew_before_seeding:
            state = GENERATORS[name].get_state_if_imported()
            self._drew_before_seeding[name] = state != self._initial[name].state

    def _handle_inspection(self, name: str, call: HookedCall) -> None:
        is_initial = name not in self._drew_before_seeding
        if is_initial and get_call_origin(call.caller) is CallOrigin.USER:
            self._inspected.add(name)


def get_random_states() -> RandomStates:
    """Return the current state of each imported generator."""
    return {
        name: generator.get_state()
        for name, generator in GENERATORS.items()
        if generator.module in sys.modules
    }


def select_changed_states(earlier: RandomStates) -> RandomStates:
    """Return those of the `earlier` states that differ from the current ones."""
    return {name: state for name, state in earlier.items() if GENERATORS[name].get_state() != state}


def set_random_states(states: RandomStates, *, mark_seeded: bool = False) -> None:
    """Set the generators to `states`. With `mark_seeded`, they count as seeded afterwards."""
    for name, state in states.items():
        GENERATORS[name].set_state(state)
        GENERATORS[name].was_seeded |= mark_seeded


def make_random_rollback() -> Callable[[], None]:
    """Return a function that restores the current states and seeded flags of all generators."""
    states = get_random_states()
    seeded_flags = {name: generator.was_seeded for name, generator in GENERATORS.items()}

    def roll_back() -> None:
        set_random_states(states)
        for name, generator in GENERATORS.items():
            generator.was_seeded = seeded_flags[name]

    return roll_back
