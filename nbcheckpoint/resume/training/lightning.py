"""Snapshots between the batches of Lightning's `Trainer.fit`.

Lightning keeps all progress in attributes, so a snapshot of the trainer holds it. A resume skips
the setup in `fit` and the start of the epoch, whose hooks have already run.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import repeat
from math import inf
from typing import Any

from nbcheckpoint.resume.library_calls import LibraryCall
from nbcheckpoint.resume.training.batches import EpochBatches
from nbcheckpoint.resume.training.interception import (
    enter_method_call,
    get_library_base,
    intercept_method,
    replace_attributes,
    skip_methods,
)
from nbcheckpoint.tracking.hooks import suspend_tracking, unwrap_hooked

_SUPPORTED_VERSION = "2."
# The methods of the two loops that precede an epoch's first batch.
_FIT_START_METHODS = ("setup_data", "reset", "on_run_start", "on_advance_start")
_EPOCH_START_METHODS = ("reset", "on_run_start")


def fit_model(fit: Callable[..., Any], trainer: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call `fit` on `trainer` with snapshots, or resume that call."""
    __tracebackhide__ = True
    call = enter_method_call("Trainer.fit", trainer)
    # The library is installed as both `lightning.pytorch` and `pytorch_lightning`.
    package = sys.modules[unwrap_hooked(fit).__module__.removesuffix(".trainer.trainer")]
    model = arguments[0] if arguments else keywords.get("model")
    if call and (reason := _find_unsupported_reason(package, trainer, model)):
        call.warn(reason)
    elif call:
        loop = _FitLoop(call, package, trainer)
        fetcher_class = package.loops.fetchers._PrefetchDataFetcher
        with (
            intercept_method(fetcher_class, "__iter__", loop.start_epoch),
            intercept_method(fetcher_class, "__next__", loop.fetch_batch),
        ):
            if call.is_resuming:
                return loop.resume_fit()
            return fit(trainer, *arguments, **keywords)
    return fit(trainer, *arguments, **keywords)


def _find_unsupported_reason(package: Any, trainer: Any, model: Any) -> str | None:
    """Return why the training of `trainer` could not be resumed exactly, or None if it can."""
    if not sys.modules[package.__name__.partition(".")[0]].__version__.startswith(
        _SUPPORTED_VERSION
    ):
        return "this version of Lightning has another training loop; use `ckpt_path`"
    if not isinstance(trainer.strategy, package.strategies.SingleDeviceStrategy):
        return "it runs in several processes; use `devices=1`, or `ckpt_path`"
    training_step = getattr(model, "training_step", None)
    if training_step and "dataloader_iter" in inspect.signature(training_step).parameters:
        return "its `training_step` takes `dataloader_iter`; take a batch, or use `ckpt_path`"
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        return "`val_check_interval` is a duration; use a number of batches"
    return None


class _FitLoop:
    """One call of `fit` on `trainer`, whose classes are those of `package`."""

    def __init__(self, call: LibraryCall, package: Any, trainer: Any) -> None:
        self._call = call
        self._package = package
        self._trainer = trainer
        self._fit_loop = trainer.fit_loop
        fetcher_class = package.loops.fetchers._PrefetchDataFetcher
        self._start_fetcher = fetcher_class.__iter__
        self._advance_fetcher = fetcher_class.__next__
        self._batches: EpochBatches | None = None
        self._has_fetched = False
        self._skipped_methods = ExitStack()

    def start_epoch(self, start_iteration: Callable[[], Any]) -> Any:
        """Call the `__iter__` method `start_iteration` of a data fetcher."""
        __tracebackhide__ = True
        fetcher = self._fit_loop._data_fetcher
        if getattr(start_iteration, "__self__", None) is not fetcher:
            return start_iteration()
        self._batches = self._create_batches()
        self._batches.start_epoch()
        return fetcher

    def fetch_batch(self, fetch_next: Callable[[], Any]) -> Any:
        """Return the result of the `__next__` method `fetch_next`, after a safepoint."""
        __tracebackhide__ = True
        batches = self._batches
        if not batches or getattr(fetch_next, "__self__", None) is not self._fit_loop._data_fetcher:
            return fetch_next()
        self._skipped_methods.close()
        batch = next(batches)
        progress = self._fit_loop.epoch_loop.batch_progress
        # The counts differ in the epoch at which one of Lightning's own checkpoints resumes.
        if self._has_fetched and progress.current.ready == batches.count - 1:
            capture = partial(self._capture_state, batches)
            logs = self._trainer._logger_connector._callback_metrics
            self._call.reach_safepoint(
                capture, done=progress.total.ready, total=self._get_total(), variables=logs
            )
        self._has_fetched = True
        return batch

    def resume_fit(self) -> None:
        """Train from the snapshot to the end of `fit`."""
        __tracebackhide__ = True
        trainer, saved = self._trainer, self._call.resumed_state
        trainer.strategy.setup_environment()
        self._batches = self._create_batches()
        self._batches.resume_epoch(saved["position"])
        self._call.finish_resume()
        for callback in self._list_callbacks("ProgressBar"):
            base = get_library_base(callback)
            base.on_train_start(callback, trainer, trainer.lightning_module)
            base.on_train_epoch_start(callback, trainer, trainer.lightning_module)
        for timer, state in zip(self._list_callbacks("Timer"), saved["timers"], strict=True):
            timer.load_state_dict(state)
            timer.on_train_start(trainer, trainer.lightning_module)
        later_paths = set(self._list_model_files()).difference(saved["files"])

        def is_existing_file(file_exists: Callable[..., bool], path: str, trainer: Any) -> bool:
            if path in later_paths:  # The repeated work overwrites it, and adds no `-v1` file.
                later_paths.remove(path)
                return False
            return file_exists(path, trainer)

        checkpoint_class = self._package.callbacks.ModelCheckpoint
        with (
            intercept_method(checkpoint_class, "file_exists", is_existing_file),
            self._skipped_methods as stack,
        ):
            stack.enter_context(skip_methods(self._fit_loop, _FIT_START_METHODS))
            stack.enter_context(skip_methods(self._fit_loop.epoch_loop, _EPOCH_START_METHODS))
            self._package.trainer.call._call_and_handle_interrupt(trainer, self._finish_fit)

    def _finish_fit(self) -> None:
        """Run the fit loop, and the steps of `fit` that follow it."""
        __tracebackhide__ = True
        trainer, hooks = self._trainer, self._package.trainer.call
        trainer._signal_connector.register_signal_handlers()
        with sys.modules["torch"].autograd.set_detect_anomaly(trainer._detect_anomaly):
            self._fit_loop.run()
        trainer._teardown()
        hooks._call_callback_hooks(trainer, "on_fit_end")
        hooks._call_lightning_module_hook(trainer, "on_fit_end")
        hooks._call_teardown_hook(trainer)
        trainer.state.status = self._package.trainer.states.TrainerStatus.FINISHED
        trainer.state.stage = None

    def _create_batches(self) -> EpochBatches:
        fetcher = self._fit_loop._data_fetcher

        def create_iterator() -> Iterator[Any]:
            self._start_fetcher(fetcher)
            return map(self._advance_fetcher, repeat(fetcher))

        return EpochBatches(fetcher.combined_loader.flattened, create_iterator)

    @contextmanager
    def _capture_state(self, batches: EpochBatches) -> Iterator[Any]:
        trainer = self._trainer
        with ExitStack() as stack:
            fetchers = (
                self._fit_loop._data_fetcher,
                self._fit_loop.epoch_loop.val_loop._data_fetcher,
            )
            for fetcher in filter(None, fetchers):
                stack.enter_context(replace_attributes(fetcher, {"iterator": None, "batches": []}))
                loader = fetcher.combined_loader
                stack.enter_context(replace_attributes(loader, {"_iterator": None}))
            no_handlers: dict[str, Any] = {"_original_handlers": {}}
            stack.enter_context(replace_attributes(trainer._signal_connector, no_handlers))
            timers = [timer.state_dict() for timer in self._list_callbacks("Timer")]
            position = batches.capture_position()
            yield {"position": position, "timers": timers, "files": self._list_model_files()}

    def _list_model_files(self) -> list[str]:
        """Return the paths of the files in the directory of each `ModelCheckpoint`."""
        directories = [callback.dirpath for callback in self._list_callbacks("ModelCheckpoint")]
        with suspend_tracking():
            return [
                os.path.join(directory, name)
                for directory in directories
                if directory and os.path.isdir(directory)
                for name in os.listdir(directory)
            ]

    def _list_callbacks(self, class_name: str) -> list[Any]:
        cls = getattr(self._package.callbacks, class_name)
        return [callback for callback in self._trainer.callbacks if isinstance(callback, cls)]

    def _get_total(self) -> int | None:
        """Return the number of batches in all epochs, or None if it is unknown."""
        trainer = self._trainer
        limits = [inf]
        if trainer.max_epochs > 0:
            limits.append(trainer.max_epochs * trainer.num_training_batches)
        if trainer.max_steps > 0:
            limits.append(trainer.max_steps * trainer.accumulate_grad_batches)
        return None if min(limits) == inf else int(min(limits))
