"""Gives the libraries that retry requests a private generator for the jitter of their delays.

A retry would otherwise advance the global generator of `random`. That would make its state an input
of the call, and would change the state that every later call and cell starts from.
"""

import random
import sys
from functools import partial
from types import ModuleType

from nbcheckpoint.background import register_fork_reset
from nbcheckpoint.tracking.hooks import Hook, HookedCall

# A module and its function that is called before a draw, and the module whose `random` draws.
_JITTER_SOURCES = (
    ("openai._base_client", "BaseClient._calculate_retry_timeout", "openai._base_client"),
    ("anthropic._base_client", "BaseClient._calculate_retry_timeout", "anthropic._base_client"),
    ("tenacity", "BaseRetrying._run_wait", "tenacity.wait"),
    ("tenacity.asyncio", "AsyncRetrying._run_wait", "tenacity.wait"),
    ("stamina._core", "_compute_backoff", "stamina._core"),
    ("backoff._sync", "_next_wait", "backoff._jitter"),
    ("backoff._async", "_next_wait", "backoff._jitter"),
    ("urllib3.util.retry", "Retry.get_backoff_time", "urllib3.util.retry"),
    ("botocore.retryhandler", "RetryHandler.__call__", "botocore.retryhandler"),
)

_generator = random.Random()
register_fork_reset(_generator.seed)


def create_jitter_hooks() -> list[Hook]:
    """Return the hooks that replace a library's generator before it computes a delay."""
    return [
        Hook("botocore.retries.standard", "ExponentialBackoff.delay_amount", _handle_aws_delay),
        *(
            Hook(module_name, function_name, partial(_replace_generator, drawing_module))
            for module_name, function_name, drawing_module in _JITTER_SOURCES
        ),
    ]


def _replace_generator(module_name: str, _: HookedCall) -> None:
    """Replace the global `random` of `module_name`, which is the module or its function."""
    namespace = vars(sys.modules[module_name])
    if type(namespace.get("random")) is ModuleType:
        namespace["random"] = _generator
    elif namespace.get("random") is random.random:
        namespace["random"] = _generator.random


def _handle_aws_delay(call: HookedCall) -> None:
    backoff = call.arguments[0]
    if getattr(backoff, "_random", None) is random.random:
        backoff._random = _generator.random
