"""The state of torch's default random generators on an accelerator.

CUDA and XPU are initialized on first use, and torch queues the calls that seed them until then.
Reading a state never initializes the backend, which would fix `CUDA_VISIBLE_DEVICES` and break
forked workers. It predicts the result of the queued calls instead, so a state does not depend on
whether an earlier cell ran or was restored.
"""

import sys
from importlib import import_module
from typing import Any

from nbcheckpoint.tracking.hooks import unwrap_hooked

# The bytes of each device's generator in hexadecimal, or "" if its seed is arbitrary. The last item
# also applies to all further devices.
type DeviceStates = list[str]

DEVICE_BACKENDS = ("cuda", "xpu", "mps")
_FIELD_BYTES = 8  # The state of a CUDA or XPU generator is its seed and its offset.
_ZERO_OFFSET = bytes(_FIELD_BYTES).hex()


def get_device_states(*, is_seeded: bool) -> DeviceStates:
    """Return the states of the accelerator's generators.

    Args:
        is_seeded: Whether the user has seeded them. If not, the seed of a generator that was never
            used is omitted, so that initializing the backend does not count as a draw.
    """
    backend = _get_backend(sys.modules["torch"])
    if backend is None:
        return []
    if _is_initialized(backend):
        get_state = unwrap_hooked(backend.get_rng_state)
        states = [_encode_state(get_state(index)) for index in range(backend.device_count())]
    else:
        states = _predict_states(backend)
    if not is_seeded and all(map(_is_unused, states)):
        return []
    while len(states) > 1 and states[-1] == states[-2]:
        states.pop()
    return states


def set_device_states(states: DeviceStates) -> None:
    """Set the accelerator's generators to `states`, as `get_device_states` returned them."""
    torch = import_module("torch")
    backend = _get_backend(torch)
    if backend is None or not states:
        return
    if not _is_initialized(backend):
        if len(states) == 1 and states[0] and _is_unused(states[0]):
            seed = int.from_bytes(bytes.fromhex(states[0]), "little")
            unwrap_hooked(backend.manual_seed_all)(seed)
            return
        if not backend.is_available():
            return
        backend.init()  # A queued seed would be applied after a queued state.
    for index in range(backend.device_count()):
        if state := states[min(index, len(states) - 1)]:
            tensor = torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
            unwrap_hooked(backend.set_rng_state)(tensor, index)


def has_pending_seed() -> bool:
    """Return whether a call that seeds the accelerator is waiting for its initialization."""
    backend = _get_backend(sys.modules["torch"])
    return backend is not None and not _is_initialized(backend) and any(_predict_states(backend))


def _get_backend(torch: Any) -> Any:
    """Return the module of the accelerator that `torch` was built for, or None."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type not in DEVICE_BACKENDS:
        return None
    return getattr(torch, accelerator.type)


def _is_initialized(backend: Any) -> bool:
    return not hasattr(backend, "is_initialized") or backend.is_initialized()  # MPS has no queue.


def _predict_states(backend: Any) -> DeviceStates:
    """Return the states that the generators of `backend` will have after its initialization."""
    states = [""]
    for call in filter(None, (*backend._queued_calls, *backend._lazy_seed_tracker.get_calls())):
        callback = call[0]
        if not getattr(callback, "__module__", "").endswith(".random"):
            continue
        cells = zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True)
        variables = {name: cell.cell_contents for name, cell in cells}
        state = ""
        if "new_state" in variables:
            state = _encode_state(variables["new_state"])
        elif "seed" in variables:
            state = (variables["seed"] % 2**64).to_bytes(2 * _FIELD_BYTES, "little").hex()
        if "_all." in callback.__qualname__:
            states = [state]
        else:
            index = getattr(variables.get("device"), "index", None) or 0
            states += states[-1:] * (index + 2 - len(states))
            states[index] = state
    return states


def _is_unused(state: str) -> bool:
    return state[len(_ZERO_OFFSET) :] in ("", _ZERO_OFFSET)


def _encode_state(state: Any) -> str:
    return str(state.numpy().tobytes().hex())
