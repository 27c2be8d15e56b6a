"""Snapshots between the optimizer steps of transformers' `Trainer.train`.

A snapshot holds the trainer as it is in the middle of training. A resume therefore skips the setup
in `train`, which would replace the optimizer and reset the callbacks, and runs the other epochs.
"""

import inspect
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from nbcheckpoint.resume.library_calls import LibraryCall
from nbcheckpoint.resume.training.batches import BatchPosition, EpochBatches
from nbcheckpoint.resume.training.interception import (
    enter_method_call,
    get_library_base,
    intercept_method,
    revert_attributes,
    skip_methods,
)

_EPOCH_PARAMETERS = {
    *("self", "model", "epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch"),
    *("trial", "ignore_keys_for_eval", "start_time", "resume_from_checkpoint", "epochs_trained"),
    "steps_trained_in_current_epoch",
}
# A resume depends on what these do, so a subclass must not override them.
_LOOP_METHODS = ("_inner_training_loop", "_run_epoch", "get_resumed_dataloader", "_load_rng_state")
_UNSUPPORTED_OPTIONS = ("auto_find_batch_size", "ignore_data_skip", "deepspeed", "fsdp")
_PROGRESS_CALLBACKS = ("ProgressCallback", "NotebookProgressCallback")


def train_model(
    train: Callable[..., Any], trainer: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    """Call `train` on `trainer` with snapshots, or resume that call."""
    __tracebackhide__ = True
    call = enter_method_call("Trainer.train", trainer)
    if call and (reason := _find_unsupported_reason(trainer)):
        call.warn(reason)
    elif call:
        loop = _TrainingLoop(call, trainer)
        with intercept_method(type(trainer), "_run_epoch", loop.run_epoch, trainer):
            if call.is_resuming:
                return loop.resume_training()
            return train(trainer, *arguments, **keywords)
    return train(trainer, *arguments, **keywords)


def _find_unsupported_reason(trainer: Any) -> str | None:
    """Return why the training of `trainer` could not be resumed exactly, or None if it can."""
    base = sys.modules["transformers.trainer"].Trainer
    if not all(hasattr(base, name) for name in _LOOP_METHODS) or (
        set(inspect.signature(base._run_epoch).parameters) != _EPOCH_PARAMETERS
    ):
        return "this version of transformers has another training loop; use `save_steps`"
    for name in _LOOP_METHODS:
        if getattr(type(trainer), name) is not getattr(base, name):
            return f"{type(trainer).__name__} overrides `{name}`; use `save_steps`"
    if trainer.args.world_size > 1:
        return "it runs in several processes; use `save_steps`"
    for name in _UNSUPPORTED_OPTIONS:
        if getattr(trainer.args, name):
            return f"`{name}` is set; unset it, or use `save_steps`"
    return None


def _is_reporter(callback: Any) -> bool:
    """Return whether `callback` holds a progress bar or a logging service's connection."""
    base = get_library_base(callback)
    return base.__name__ in _PROGRESS_CALLBACKS or base.__module__.startswith(
        "transformers.integrations"
    )


class _TrainingLoop:
    """One call of `train` on `trainer`."""

    def __init__(self, call: LibraryCall, trainer: Any) -> None:
        self._call = call
        self._trainer = trainer
        self._reporters = list(filter(_is_reporter, trainer.callback_handler.callbacks))
        self._initial_attributes = [vars(callback).copy() for callback in self._reporters]
        self._resumed_position: BatchPosition | None = None
        self._last_step: int | None = None  # at the last safepoint, or at the start

    def run_epoch(self, run_epoch: Callable[..., None], **options: Any) -> None:
        """Call `run_epoch` with `options`, and a data loader that has safepoints."""
        __tracebackhide__ = True
        if self._last_step is None:
            self._last_step = self._trainer.state.global_step
        # The trainer replaces the loader in the epoch at which one of its own checkpoints resumes.
        if not options["resume_from_checkpoint"] or options["epoch"] != options["epochs_trained"]:
            iterate_batches = partial(self._iterate_batches, options.copy())
            options["train_dataloader"] = _LoaderProxy(options["train_dataloader"], iterate_batches)
        run_epoch(**options)

    def resume_training(self) -> Any:
        """Run the epochs that follow the snapshot, and return the result of `train`."""
        __tracebackhide__ = True
        trainer, saved = self._trainer, self._call.resumed_state
        self._resumed_position = position = saved["position"]
        options = saved["options"] | {"start_time": time.time() - saved["seconds"]}
        first_epoch = options.pop("epoch")
        # With these, the trainer counts the first epoch's steps from the snapshot.
        options["resume_from_checkpoint"] = ""
        options["epochs_trained"] = first_epoch
        options["steps_trained_in_current_epoch"] = position["count"] - 1
        with (
            skip_methods(trainer, ["_load_rng_state"]),
            intercept_method(type(trainer), "get_resumed_dataloader", _keep_loader, trainer),
        ):
            trainer._run_epoch(epoch=first_epoch, **options)
        for epoch in range(first_epoch + 1, trainer.state.num_train_epochs):
            if trainer.control.should_training_stop:
                break
            handler = trainer.callback_handler
            trainer.control = handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
            trainer._run_epoch(epoch=epoch, **options)
        counts = trainer.set_initial_training_values(trainer.args, options["train_dataloader"])
        sample_count = counts[3]
        return trainer._finalize_training(options["trial"], sample_count, options["start_time"])

    def _iterate_batches(self, options: dict[str, Any]) -> Iterator[Any]:
        """Return the batches of the epoch whose arguments are `options`."""
        loader = options["train_dataloader"]
        batches = EpochBatches(loader, partial(iter, loader))
        if position := self._resumed_position:
            self._resumed_position = None
            batches.resume_epoch(position)
            self._call.finish_resume()
            self._start_reporters()
        else:
            batches.start_epoch()
        return self._add_safepoints(batches, options)

    def _add_safepoints(self, batches: EpochBatches, options: dict[str, Any]) -> Iterator[Any]:
        __tracebackhide__ = True
        state = self._trainer.state
        capture = partial(self._capture_state, batches, options)
        for batch in batches:
            if state.global_step != self._last_step:  # This is the first batch of a step.
                self._last_step = state.global_step
                logs = state.log_history[-1] if state.log_history else {}
                self._call.reach_safepoint(
                    capture, done=state.global_step, total=state.max_steps, variables=logs
                )
            yield batch

    @contextmanager
    def _capture_state(self, batches: EpochBatches, options: dict[str, Any]) -> Iterator[Any]:
        with ExitStack() as stack:
            for callback, attributes in zip(self._reporters, self._initial_attributes, strict=True):
                stack.enter_context(revert_attributes(callback, attributes))
            seconds = time.time() - options["start_time"]
            yield {"position": batches.capture_position(), "options": options, "seconds": seconds}

    def _start_reporters(self) -> None:
        trainer = self._trainer
        handler = trainer.callback_handler
        names = ("model", "processing_class", "optimizer", "lr_scheduler", "train_dataloader")
        objects = {name: getattr(handler, name) for name in names}
        for callback in self._reporters:
            get_library_base(callback).on_train_begin(
                callback, trainer.args, trainer.state, trainer.control, **objects
            )


def _keep_loader(_method: Any, loader: Any, _batch_count: int) -> Any:
    return loader


class _LoaderProxy:
    """A proxy for `loader`, whose iterator is the result of `create_iterator`."""

    def __init__(self, loader: Any, create_iterator: Callable[[], Iterator[Any]]) -> None:
        self._loader = loader
        self._create_iterator = create_iterator

    def __iter__(self) -> Iterator[Any]:
        return self._create_iterator()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
