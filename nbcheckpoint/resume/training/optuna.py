"""Snapshots between the trials of Optuna's `Study.optimize`.

A snapshot holds the study with its trials and its sampler, so a resume only asks for fewer trials.
"""

import inspect
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from nbcheckpoint.resume.training.interception import enter_method_call
from nbcheckpoint.tracking.hooks import is_instance_by_name


def optimize_study(
    optimize: Callable[..., None], study: Any, /, *arguments: Any, **keywords: Any
) -> None:
    """Call `optimize` on `study` with snapshots, or resume that call."""
    __tracebackhide__ = True
    call = enter_method_call("Study.optimize", study)
    if not call:
        return optimize(study, *arguments, **keywords)
    options = inspect.signature(optimize).bind(study, *arguments, **keywords).arguments
    del options["self"]
    if reason := _find_unsupported_reason(study, options):
        call.warn(reason)
        return optimize(study, **options)

    total = options.get("n_trials")
    trial_count, seconds = call.resumed_state if call.is_resuming else (0, 0.0)
    start_time = time.monotonic() - seconds
    if total is not None:
        options["n_trials"] = total - trial_count
    if options.get("timeout") is not None:
        options["timeout"] -= seconds

    def finish_trial(*_: Any) -> None:
        __tracebackhide__ = True
        nonlocal trial_count
        trial_count += 1
        if not study._stop_flag:  # A resumed call would clear it.
            state = trial_count, time.monotonic() - start_time
            call.reach_safepoint(lambda: nullcontext(state), done=trial_count, total=total)

    options["callbacks"] = [*(options.get("callbacks") or ()), finish_trial]
    call.finish_resume()
    return optimize(study, **options)


def _find_unsupported_reason(study: Any, options: dict[str, Any]) -> str | None:
    """Return why `optimize` with `options` could not be resumed exactly, or None if it can."""
    if not is_instance_by_name(study._storage, "optuna.storages", "InMemoryStorage"):
        return "its trials are in a storage, which keeps them itself; use `load_if_exists=True`"
    if options.get("n_jobs", 1) != 1:
        return "its trials run in threads; use `n_jobs=1`"
    return None
