"""Snapshots between the batches of Keras' `Model.fit`, on the torch and jax backends.

A resume calls `fit` with the snapshot's epoch as `initial_epoch`. Until the snapshot's batch is
reached, only the progress bar receives events.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

from nbcheckpoint.resume.library_calls import LibraryCall
from nbcheckpoint.resume.training.batches import EpochBatches, preserve_state
from nbcheckpoint.resume.training.interception import (
    enter_method_call,
    intercept_method,
    replace_attributes,
)
from nbcheckpoint.serialization.adapter import apply_patches
from nbcheckpoint.serialization.adapters.keras import read_values
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.tracking.hooks import is_instance_by_name

_SUPPORTED_VERSION = "3."


def fit_model(fit: Callable[..., Any], model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call `fit` on `model` with snapshots, or resume that call."""
    __tracebackhide__ = True
    call = enter_method_call("Model.fit", model)
    if not call:
        return fit(model, *arguments, **keywords)
    options = inspect.signature(fit).bind(model, *arguments, **keywords).arguments
    del options["self"]
    keras = sys.modules["keras"]
    if reason := _find_unsupported_reason(keras, model, options):
        call.warn(reason)
        return fit(model, **options)
    loop = _FitLoop(call, keras, model)
    iterator_class = sys.modules["keras.src.trainers.epoch_iterator"].EpochIterator
    with (
        intercept_method(keras.callbacks.CallbackList, "on_epoch_begin", loop.begin_epoch),
        intercept_method(iterator_class, "_enumerate_iterator", loop.enumerate_steps),
    ):
        return loop.resume_fit(fit, options) if call.is_resuming else fit(model, **options)


def _find_unsupported_reason(keras: Any, model: Any, options: dict[str, Any]) -> str | None:
    """Return why `fit` with `options` could not be resumed exactly, or None if it can."""
    data, callbacks = options.get("x"), options.get("callbacks")
    if not keras.__version__.startswith(_SUPPORTED_VERSION):
        return "this version of Keras has another training loop; use `BackupAndRestore`"
    if options.get("steps_per_epoch") or getattr(model, "steps_per_execution", 1) != 1:
        return "`steps_per_epoch` or `steps_per_execution` is set; use `BackupAndRestore`"
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return "`callbacks` is a `CallbackList`; pass a list"
    if any(isinstance(item, keras.callbacks.BackupAndRestore) for item in _flatten(callbacks)):
        return "`BackupAndRestore` resumes it instead"
    if isinstance(data, keras.utils.PyDataset):
        if data.workers > 1 or data.use_multiprocessing:
            return "its `PyDataset` has workers; set `workers=1`"
    elif not is_instance_by_name(data, "torch.utils.data", "DataLoader") and not all(
        hasattr(item, "shape") for item in _flatten(data)
    ):
        return "its data is a stream; pass arrays, a `PyDataset` or a `DataLoader`"
    return None


def _flatten(structure: Any) -> list[Any]:
    """Return the leaves of the nested `structure`, which may be None."""
    return [] if structure is None else list(sys.modules["keras"].tree.flatten(structure))


class _FitLoop:
    """One call of `fit` on `model`."""

    def __init__(self, call: LibraryCall, keras: Any, model: Any) -> None:
        self._call = call
        self._keras = keras
        self._model = model
        self._callback_list: Any = None
        self._epoch = 0
        self._is_epoch_starting = False
        self._has_fetched = False
        self._is_resuming = call.is_resuming
        self._setup_guards = ExitStack()  # undo the setup of a resumed `fit`

    def resume_fit(self, fit: Callable[..., Any], options: dict[str, Any]) -> Any:
        """Call `fit` with `options` so that it continues from the snapshot."""
        __tracebackhide__ = True
        model, saved = self._model, self._call.resumed_state
        callbacks = _flatten(options.get("callbacks"))
        if model.history not in callbacks:
            callbacks.append(model.history)
        options |= {"callbacks": callbacks, "initial_epoch": saved["epoch"]}
        list_class = self._keras.callbacks.CallbackList
        dataset_module = sys.modules["keras.src.trainers.data_adapters.py_dataset_adapter"]
        with self._setup_guards as guards:
            guards.callback(apply_patches, [get_adapter(type(model)).make_patch(model, False)])
            guards.enter_context(preserve_state(options["x"]))
            guards.enter_context(intercept_method(list_class, "on_train_begin", self._notify_bar))
            for name in ("on_epoch_begin", "on_epoch_end"):  # A data set may shuffle in these.
                adapter_class = dataset_module.PyDatasetAdapter
                guards.enter_context(intercept_method(adapter_class, name, lambda _: None))
            return fit(model, **options)

    def begin_epoch(self, notify_callbacks: Any, epoch: int, logs: Any = None) -> None:
        """Call the method `notify_callbacks` of a `CallbackList`, at the start of `epoch`."""
        __tracebackhide__ = True
        callback_list = notify_callbacks.__self__
        is_own = callback_list._model is self._model
        if is_own and self._is_resuming:
            self._notify_bar(notify_callbacks, epoch, logs)
        else:
            notify_callbacks(epoch, logs)
        if is_own:
            self._callback_list = callback_list
            self._epoch = epoch
            self._is_epoch_starting = True

    def enumerate_steps(self, enumerate_steps: Any) -> Any:
        """Return the result of the method `enumerate_steps`, with safepoints if it is training."""
        if not self._is_epoch_starting:
            return enumerate_steps()
        self._is_epoch_starting = False
        if enumerate_steps.__self__.num_batches is None:
            self._call.warn("its number of batches is unknown; define `__len__`")
            return enumerate_steps()
        return self._add_safepoints(enumerate_steps)

    def _add_safepoints(self, enumerate_steps: Any) -> Iterator[Any]:
        __tracebackhide__ = True
        epoch_iterator = enumerate_steps.__self__
        adapter = epoch_iterator.data_adapter
        loader = getattr(adapter, "py_dataset", None) or getattr(adapter, "_dataloader", None)
        batches = EpochBatches(loader, lambda: map(_fetch_step, enumerate_steps()))
        if self._is_resuming:
            self._resume_epoch(batches, adapter)
        else:
            batches.start_epoch()
        if not self._has_fetched:
            self._reopen_csv_logs()
        capture = partial(self._capture_state, batches, adapter)
        batch_count = epoch_iterator.num_batches
        total = self._callback_list.params["epochs"] * batch_count
        for first_step, last_step, data in batches:
            if self._has_fetched:
                done = self._epoch * batch_count + first_step
                self._call.reach_safepoint(capture, done=done, total=total)
            self._has_fetched = True
            yield first_step, last_step, iter(data)

    def _resume_epoch(self, batches: EpochBatches, adapter: Any) -> None:
        """Undo the setup of `fit`, and bring `batches` of the data `adapter` to the snapshot."""
        saved = self._call.resumed_state
        adapter._epoch = saved["data_epoch"]
        batches.resume_epoch(saved["position"])
        self._setup_guards.close()
        for variable, value in zip(self._model.metrics_variables, saved["metrics"], strict=True):
            variable.assign(value)
        self._is_resuming = False
        self._call.finish_resume()

    def _reopen_csv_logs(self) -> None:
        """Open the file of each `CSVLogger` in append mode, so that a resume can roll it back."""
        for logger in self._list_csv_loggers():
            if logger.csv_file:
                logger.csv_file.close()
            logger.csv_file = open(logger.filename, "a")  # noqa: SIM115 (`fit` closes it.)
            logger.append_header = not logger.csv_file.tell()

    @contextmanager
    def _capture_state(self, batches: EpochBatches, adapter: Any) -> Iterator[Any]:
        self._callback_list._flush_futures()
        if hasattr(self._model, "state_sync"):  # With jax, the variables are stale until then.
            self._model.state_sync()
        state = {
            "position": batches.capture_position(),
            "epoch": self._epoch,
            "data_epoch": adapter._epoch,
            "metrics": read_values(self._model.metrics_variables),
        }
        with ExitStack() as stack:
            for logger in self._list_csv_loggers():
                stack.enter_context(replace_attributes(logger, {"csv_file": None, "writer": None}))
            yield state

    def _notify_bar(self, notify_callbacks: Any, *arguments: Any) -> None:
        """Call the method `notify_callbacks` of a `CallbackList` for its progress bar alone."""
        callback_list = notify_callbacks.__self__
        bars = list(filter(None, [callback_list._progbar]))
        with replace_attributes(callback_list, {"callbacks": bars}):
            notify_callbacks(*arguments)

    def _list_csv_loggers(self) -> list[Any]:
        cls = self._keras.callbacks.CSVLogger
        return [item for item in self._callback_list.callbacks if isinstance(item, cls)]


def _fetch_step(step: tuple[int, int, Iterator[Any]]) -> tuple[int, int, list[Any]]:
    """Return `step` with its batch in a list, in place of the iterator that yields that batch."""
    first_step, last_step, iterator = step
    return first_step, last_step, list(islice(iterator, 1))
