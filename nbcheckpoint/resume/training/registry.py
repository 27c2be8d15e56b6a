"""The library functions that run a training loop, and the hooks that make them resumable.

Each library's module has functions that take the original function and its arguments. A module is
loaded when one of them is first called, and imports no library itself.
"""

from collections.abc import Callable
from typing import Any

from nbcheckpoint.tracking.hooks import Hook
lazy from nbcheckpoint.resume.training import keras, lightning, optuna, sklearn, transformers


def create_training_hooks() -> list[Hook]:
    """Return a hook for each function that starts a training loop."""
    return [
        _create_hook("transformers.trainer", "Trainer.train", lambda: transformers.train_model),
        _create_hook("lightning.pytorch", "Trainer.fit", lambda: lightning.fit_model),
        _create_hook("pytorch_lightning", "Trainer.fit", lambda: lightning.fit_model),
        _create_hook("keras.src.backend.jax.trainer", "Trainer.fit", lambda: keras.fit_model),
        _create_hook("keras.src.backend.torch.trainer", "Trainer.fit", lambda: keras.fit_model),
        _create_hook("optuna.study.study", "Study.optimize", lambda: optuna.optimize_study),
        _create_hook(
            "sklearn.model_selection._search", "BaseSearchCV.fit", lambda: sklearn.fit_search
        ),
        _create_hook("sklearn.utils.parallel", "Parallel.__call__", lambda: sklearn.run_parallel),
    ]


def _create_hook(module: str, name: str, get_runner: Callable[[], Callable[..., Any]]) -> Hook:
    def run_loop(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        return get_runner()(function, *arguments, **keywords)

    return Hook(module, name, None, replacement=run_loop)
