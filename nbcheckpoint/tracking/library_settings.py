"""The process-wide settings of libraries that can be read and written by value.

A group's state consists of the settings that differ from their defaults. A library that is not
imported therefore has the same state as one that nothing has configured.
"""

import json
import logging
import re
import socket
import sys
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from itertools import filterfalse
from operator import attrgetter, eq
from typing import Any, ClassVar, Self, cast, override

from nbcheckpoint._cpython import get_environment_snapshot
from nbcheckpoint.serialization.adapter import make_portable_path
from nbcheckpoint.serialization.bytecode import LOCAL_TIME_MARKER
from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.tracking.log_collectors import is_user_collector

type SettingValues = dict[str, Any]  # by the name of the setting

# The module of a function, and its attribute path within that module.
type FunctionName = tuple[str, str]

_NUMPY_PACKAGES = ("numpy", "pandas", "scipy", "sklearn", "xarray", "statsmodels")


class SettingGroup(ABC):
    """Settings of one library that the same code reads. The group is one input.

    Attributes:
        description: A noun phrase for the status line.
        module: The module without which all settings have their defaults.
        packages: Code that can reach one of these packages may read the settings.
        readers: A call of one of these functions reads them.
        writers: A call of one of these functions may assign a setting the value that it has.
        code_names: Code that names one of these attributes, or has one of these markers, may read
            or assign them.
        has_implicit_changes: Libraries change the settings when they are imported, so a change is
            an effect only of code that reaches `packages`.
    """

    description: ClassVar[str]
    module: ClassVar[str]
    packages: ClassVar[tuple[str, ...]] = ()
    readers: ClassVar[tuple[FunctionName, ...]] = ()
    writers: ClassVar[tuple[FunctionName, ...]] = ()
    code_names: ClassVar[frozenset[str]] = frozenset()
    has_implicit_changes: ClassVar[bool] = False
    _DEFAULTS: ClassVar[Mapping[str, Any]] = frozendict()

    @abstractmethod
    def read_values(self, module: Any) -> SettingValues:
        """Return the current value of each setting of the imported `module`."""

    @abstractmethod
    def write_value(self, module: Any, name: str, value: Any) -> None:
        """Set the setting `name` of `module` to `value`."""

    def get_defaults(self, module: Any) -> Mapping[str, Any]:
        """Return the values that `module` starts with. An omitted setting starts as None."""
        return self._DEFAULTS

    def read_overrides(self) -> SettingValues:
        """Return the settings that differ from their defaults."""
        module = sys.modules.get(self.module)
        if module is None:
            return {}
        try:
            values, defaults = self.read_values(module), self.get_defaults(module)
        except AttributeError, KeyError:  # The module is still being imported.
            return {}
        get_default = defaults.get
        return {
            name: value
            for name, value in values.items()
            if value is not (default := get_default(name)) and value != default
        }

    def find_changes(self, old: SettingValues, new: SettingValues) -> SettingValues:
        """Return the assignments that turn the overrides `old` into the overrides `new`."""
        changes = {
            name: value for name, value in new.items() if name not in old or old[name] != value
        }
        for name in sorted(old.keys() - new.keys()):
            changes[name] = self.get_defaults(sys.modules[self.module]).get(name)
        return changes

    def make_unchanged_check(self) -> Callable[[], bool]:
        """Return a function that returns True only if the settings are still as they are now."""
        module = sys.modules.get(self.module)
        if module is None:
            return lambda: self.module not in sys.modules
        values = self.read_values(module)
        return lambda: self.read_values(module) == values

    def select_inputs(self, overrides: SettingValues) -> SettingValues:
        """Return the part of `overrides` that the result of a run can depend on."""
        return overrides


class _MatplotlibSettings(SettingGroup):
    description = "matplotlib's style"
    module = "matplotlib"
    packages = ("matplotlib", "seaborn", "pylab")
    readers = (("matplotlib.figure", "FigureBase.__init__"),)

    @override
    def read_values(self, module: Any) -> SettingValues:
        colors = module.colors.get_named_colors_mapping()
        return self._normalize_parameters(module.rcParams) | self._select_color_codes(
            module, colors
        )

    @override
    def get_defaults(self, module: Any) -> Mapping[str, Any]:
        defaults = self._normalize_parameters(module.rcParamsOrig)
        defaults["backend"] = self._normalize_backend(get_environment_snapshot().get("MPLBACKEND"))
        return defaults | self._select_color_codes(module, module.colors.BASE_COLORS)

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        if name in module.colors.BASE_COLORS:
            module.colors.get_named_colors_mapping()[name] = value
        elif name != "backend":
            module.rcParams[name] = value
        elif value:
            module.use(value)

    @staticmethod
    def _select_color_codes(module: Any, colors: Mapping[str, Any]) -> SettingValues:
        """Return the `colors` that have a one-letter code, which seaborn's themes replace."""
        return {code: colors[code] for code in module.colors.BASE_COLORS}

    def _normalize_parameters(self, parameters: Any) -> SettingValues:
        """Copy `parameters`, without what pyplot assigns when it creates its first figure."""
        values = dict(dict.items(parameters))  # `RcParams.items` would select a backend.
        del values["interactive"], values["backend_fallback"]
        values["backend"] = self._normalize_backend(values.get("backend"))
        return values

    @staticmethod
    def _normalize_backend(backend: object) -> str | None:
        """Return None if pyplot selects the backend itself. A kernel sets `MPLBACKEND`."""
        if not (isinstance(backend, str) and "MPLBACKEND" in get_environment_snapshot()):
            return None
        return "inline" if "inline" in backend else backend.lower()


class ObservableOptions(dict[str, Any]):
    """A replacement for a dict of options. Unlike those of a dict, its methods can be hooked."""


class _PandasOptions(SettingGroup):
    description = "pandas' options"
    module = "pandas._config.config"
    packages: ClassVar[tuple[str, ...]] = ("pandas", "geopandas", "seaborn", "statsmodels")
    is_display: ClassVar[bool] = False

    @override
    def read_values(self, module: Any) -> SettingValues:
        values = {}
        worklist = [
            (name, options)
            for name, options in module._global_config.items()
            if (name == "display") is self.is_display
        ]
        for path, value in worklist:
            if path in module._registered_options:
                values[path] = value
            else:
                worklist += [(f"{path}.{name}", item) for name, item in value.items()]
        return values

    @override
    def get_defaults(self, module: Any) -> Mapping[str, Any]:
        return {name: option.defval for name, option in module._registered_options.items()}

    @override
    def make_unchanged_check(self) -> Callable[[], bool]:
        options = getattr(sys.modules.get(self.module), "_global_config", None)
        if options is None:
            return super().make_unchanged_check()
        return partial(eq, options, _copy_nested_dicts(options))

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # The run has shown any deprecation.
            module.set_option(name, value)


def _copy_nested_dicts(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _copy_nested_dicts(item) for name, item in value.items()}


class _PandasDisplayOptions(_PandasOptions):
    description = "pandas' display options"
    packages = ()
    readers = ((__name__, "ObservableOptions.__getitem__"),)
    writers = ((__name__, "ObservableOptions.__setitem__"),)
    is_display = True

    @override
    def read_values(self, module: Any) -> SettingValues:
        options = module._global_config
        # pandas reads its options straight from this dict.
        if type(options["display"]) is dict:
            options["display"] = ObservableOptions(options["display"])
        return super().read_values(module)


class _PolarsOptions(SettingGroup):
    description = "polars' options"
    module = "polars.config"
    readers = (
        *(("polars", f"DataFrame.{name}") for name in ("__str__", "_repr_html_")),
        *(("polars", f"Series.{name}") for name in ("__str__", "_repr_html_")),
    )
    code_names = frozenset({"Config"})
    _DEFAULTS = frozendict(
        set_fmt_float="mixed",
        set_thousands_separator="",
        set_decimal_separator=".",
        set_trim_decimal_zeros=False,
    )

    @override
    def read_values(self, module: Any) -> SettingValues:
        environment = get_environment_snapshot()
        values = {name: environment.get(name) for name in module._POLARS_CFG_ENV_VARS}
        return values | {name: read() for name, read in module._POLARS_CFG_DIRECT_VARS.items()}

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        section = "direct" if name in module._POLARS_CFG_DIRECT_VARS else "environment"
        module.Config.load(json.dumps({section: {name: value}}))


class _NumpyErrorHandling(SettingGroup):
    description = "NumPy's error handling"
    module = "numpy"
    packages = _NUMPY_PACKAGES
    _DEFAULTS = frozendict(divide="warn", over="warn", under="ignore", invalid="warn")

    @override
    def read_values(self, module: Any) -> SettingValues:
        return dict(module.geterr())

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        module.seterr(**{name: value})


class _NumpyPrintOptions(SettingGroup):
    description = "NumPy's print options"
    module = "numpy._core.printoptions"
    readers = (("numpy._core.arrayprint", "_array2string"),)
    code_names = frozenset({"set_printoptions", "get_printoptions", "printoptions"})

    @override
    def read_values(self, module: Any) -> SettingValues:
        return dict(module.format_options.get())

    @override
    def get_defaults(self, module: Any) -> Mapping[str, Any]:
        return dict(module.default_format_options_dict)

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        # `set_printoptions` would also reset the formatter.
        module.format_options.set(module.format_options.get() | {name: value})


class _SklearnConfiguration(SettingGroup):
    description = "scikit-learn's configuration"
    module = "sklearn._config"
    packages = ("sklearn", "imblearn")

    @override
    def read_values(self, module: Any) -> SettingValues:
        return dict(module.get_config())

    @override
    def get_defaults(self, module: Any) -> Mapping[str, Any]:
        return dict(module._global_config)

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        module.set_config(**{name: value})


class _TorchFlags(SettingGroup):
    description = "torch's default dtype and flags"
    module = "torch"
    packages = ("torch", "torchvision", "transformers", "lightning", "pytorch_lightning")
    _CUDNN_FLAGS = ("enabled", "benchmark", "deterministic")
    _DEFAULTS = frozendict(
        dtype="float32", grad=True, deterministic=(False, False), matmul="highest", anomaly=False
    ) | {"cudnn.enabled": True, "cudnn.benchmark": False, "cudnn.deterministic": False}

    @override
    def read_values(self, module: Any) -> SettingValues:
        cudnn = module.backends.cudnn
        values = {f"cudnn.{name}": getattr(cudnn, name) for name in self._CUDNN_FLAGS}
        with suppress(RuntimeError):  # It is undefined once a backend has a precision of its own.
            values["matmul"] = module.get_float32_matmul_precision()
        return values | {
            "dtype": str(module.get_default_dtype()).removeprefix("torch."),
            "grad": module.is_grad_enabled(),
            "anomaly": module.is_anomaly_enabled(),
            "deterministic": (
                module.are_deterministic_algorithms_enabled(),
                module.is_deterministic_algorithms_warn_only_enabled(),
            ),
        }

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        match name:
            case "dtype":
                module.set_default_dtype(getattr(module, value))
            case "grad":
                module.set_grad_enabled(value)
            case "anomaly":
                module.set_anomaly_enabled(value)
            case "matmul":
                module.set_float32_matmul_precision(value)
            case "deterministic":
                module.use_deterministic_algorithms(value[0], warn_only=value[1])
            case _:
                setattr(module.backends.cudnn, name.removeprefix("cudnn."), value)


class _DecimalContext(SettingGroup):
    description = "the decimal context"
    module = "decimal"
    packages = ("decimal", "_decimal")
    _FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")

    @override
    def read_values(self, module: Any) -> SettingValues:
        return self._describe_context(module.getcontext())

    @override
    def get_defaults(self, module: Any) -> Mapping[str, Any]:
        return self._describe_context(module.DefaultContext)

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        context = module.getcontext()
        if name == "traps":
            value = {signal: signal.__name__ in value for signal in context.traps}
        setattr(context, name, value)

    def _describe_context(self, context: Any) -> SettingValues:
        traps = [signal.__name__ for signal, is_enabled in context.traps.items() if is_enabled]
        return {name: getattr(context, name) for name in self._FIELDS} | {"traps": traps}


class _WarningFilters(SettingGroup):
    """Each filter is a setting whose name is its JSON form. The last one has precedence.

    Any code can issue a warning, but its values depend only on filters that raise an exception.
    """

    description = "the warnings filters"
    module = "warnings"
    packages: ClassVar[tuple[str, ...]] = ("warnings", "_py_warnings")
    has_implicit_changes = True

    @override
    def read_values(self, module: Any) -> SettingValues:
        return {_encode_filter(entry): entry for entry in reversed(_get_filters())}

    @override
    def find_changes(self, old: SettingValues, new: SettingValues) -> SettingValues:
        # A filter that was added again is an equal, new tuple.
        added = [name for name, entry in new.items() if old.get(name) is not entry]
        # One that was appended has less precedence than an older filter.
        first_old_index = next((i for i, name in enumerate(new) if name not in added), 0)
        appended = list(new)[:first_old_index]
        changes = dict.fromkeys(sorted(old.keys() - new.keys()), "remove")
        changes |= dict.fromkeys(reversed(appended), "append")
        return changes | {name: "insert" for name in added if name not in appended}

    @override
    def make_unchanged_check(self) -> Callable[[], bool]:
        filters = list(_get_filters())
        return lambda: _get_filters() == filters

    @override
    def select_inputs(self, overrides: SettingValues) -> SettingValues:
        names: list[str] = []
        for name, (action, message, category, source, _) in overrides.items():
            package = getattr(category, "__module__", "").partition(".")[0]
            # The shell has its own `error` filter, and libraries add specific ones on import.
            is_error = action == "error" and package != "IPython"
            if is_error or (names and package == "builtins" and not (message or source)):
                names.append(name)
        return {name: index for index, name in enumerate(names)}

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        action, message, category_module, category_name, source, line = json.loads(name)
        if value == "remove":
            filters = _get_filters()
            filters[:] = [entry for entry in filters if _encode_filter(entry) != name]
            return
        with suppress(KeyError, AttributeError):  # Nothing can issue an undefined category.
            category = reduce(getattr, category_name.split("."), sys.modules[category_module])
            module.filterwarnings(action, message, category, source, line, value == "append")


class _IgnoredWarnings(_WarningFilters):
    """The filters that would have hidden a warning that the run showed."""

    packages = ()
    readers = (("warnings", "_showwarnmsg"),)

    @override
    def read_values(self, module: Any) -> SettingValues:
        # The filters that libraries add name a message or a module.
        return {
            _encode_filter(entry): True
            for entry in _get_filters()
            if entry[0] == "ignore" and not (entry[1] or entry[3])
        }

    @override
    def find_changes(self, old: SettingValues, new: SettingValues) -> SettingValues:
        return {}  # They are changes of the base class's group.

    @override
    def select_inputs(self, overrides: SettingValues) -> SettingValues:
        return overrides


def _get_filters() -> list[Any]:
    return cast("list[Any]", warnings.filters)


@lru_cache(maxsize=1024)
def _encode_filter(entry: tuple[Any, ...]) -> str:
    action, message, category, source, line = entry
    patterns = [
        f"{re.escape(pattern)}$" if type(pattern) is str else getattr(pattern, "pattern", "")
        for pattern in (message, source)
    ]
    # `simplefilter` accepts a tuple of categories, which cannot be restored.
    names = [getattr(category, name, repr(category)) for name in ("__module__", "__qualname__")]
    return json.dumps([action, patterns[0], *names, patterns[1], line])


@dataclass(repr=False)
class _CustomLoggingParts:
    """The `filters` of a logger, and those of its `handlers` that a hit cannot create.

    Attributes:
        handler_settings: The level, the formatter and the filters of each of `handlers`.
    """

    filters: list[Any]
    handlers: list[logging.Handler]
    handler_settings: list[tuple[int, logging.Formatter | None, list[Any]]]

    @classmethod
    def from_logger(cls, logger: logging.Logger) -> Self | None:
        """Return the current parts of `logger`, or None if it has none."""
        handlers = list(filterfalse(_describe_handler, logger.handlers))
        settings = [(handler.level, handler.formatter, handler.filters[:]) for handler in handlers]
        return cls(logger.filters[:], handlers, settings) if handlers or logger.filters else None

    @override
    def __repr__(self) -> str:
        names = [type(part).__name__ for part in (*self.filters, *self.handlers)]
        settings = [
            (level, getattr(formatter, "_fmt", None), len(filters))
            for level, formatter, filters in self.handler_settings
        ]
        return repr([names, settings])

    @override
    def __reduce__(self) -> str:
        raise TypeError("a hit cannot create a custom logging handler or filter")


class _LogCollectors(SettingGroup):
    """The handlers that keep messages in memory, which any library may log to."""

    description = "the handlers that collect log messages"
    module = "logging"
    packages = ("logging",)

    @override
    def read_values(self, module: Any) -> SettingValues:
        if not self._has_collector(module):
            return {}
        return {
            f"{name} {type(handler).__name__}": [handler.level, logger.getEffectiveLevel()]
            for name, logger in (
                ("", logging.root),
                *logging.root.manager.loggerDict.copy().items(),
            )
            if isinstance(logger, logging.Logger)
            for handler in filter(is_user_collector, logger.handlers)
        }

    @override
    def make_unchanged_check(self) -> Callable[[], bool]:
        module = sys.modules[self.module]
        if self._has_collector(module):
            return super().make_unchanged_check()
        return partial(eq, module._handlerList, module._handlerList[:])

    @override
    def find_changes(self, old: SettingValues, new: SettingValues) -> SettingValues:
        return {}  # They are changes of the logging configuration.

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        raise KeyError(name)

    @staticmethod
    def _has_collector(module: Any) -> bool:
        return any(is_user_collector(reference()) for reference in module._handlerList[:])


class _LoggingConfiguration(SettingGroup):
    """The level of each logger, and the streams and files of those that are not a library's."""

    description = "the logging configuration"
    module = "logging"
    packages = ("logging",)
    has_implicit_changes = True

    @override
    def read_values(self, module: Any) -> SettingValues:
        values: SettingValues = {"disable ": logging.root.manager.disable or None}
        for name, logger in (("", logging.root), *logging.root.manager.loggerDict.copy().items()):
            if isinstance(logger, logging.Logger):
                if logger.level or not name:
                    values[f"level {name}"] = logger.level
                has_parts = logger.handlers or logger.filters or not logger.propagate
                if has_parts and not _is_library_logger(name):
                    handlers = list(filter(None, map(_describe_handler, logger.handlers)))
                    values[f"handlers {name}"] = handlers or None
                    values[f"detached {name}"] = not logger.propagate or None
                    values[f"custom {name}"] = _CustomLoggingParts.from_logger(logger)
        return values

    @override
    def get_defaults(self, module: Any) -> Mapping[str, Any]:
        return {"level ": logging.WARNING}

    @override
    def select_inputs(self, overrides: SettingValues) -> SettingValues:
        return {
            name: value
            for name, value in overrides.items()
            if not _is_library_logger(name.partition(" ")[2])
        }

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        field, _, logger_name = name.partition(" ")
        logger = logging.getLogger(logger_name)
        if field == "disable":
            logging.disable(value or logging.NOTSET)
        elif field == "level":
            logger.setLevel(value or logging.NOTSET)
        elif field == "detached":
            logger.propagate = not value
        elif field == "custom":
            kept_handlers = list(filter(_describe_handler, logger.handlers))
            logger.handlers = kept_handlers + (value.handlers if value else [])
            logger.filters = list(value.filters) if value else []
        else:
            missing = list(value or ())
            for handler in logger.handlers[::-1]:
                if (description := _describe_handler(handler)) in missing:
                    missing.remove(description)
                elif description:
                    logger.removeHandler(handler)
            for description in missing:
                logger.addHandler(_create_handler(*description))


def can_restore_handler(logger: logging.Logger, handler: logging.Handler) -> bool:
    """Return whether a hit of the run that added `handler` to `logger` adds an equivalent one."""
    is_own_logger = logger is logging.root or not _is_library_logger(logger.name)
    return is_own_logger and _describe_handler(handler) is not None


def _is_library_logger(name: str) -> bool:
    return is_library_module(name.partition(".")[0])


def _describe_handler(handler: logging.Handler) -> list[Any] | None:
    """Return the arguments of `_create_handler`, or None if it cannot create such a `handler`."""
    formatter = handler.formatter or logging.Formatter()
    if handler.filters or type(formatter) is not logging.Formatter:
        return None
    if type(handler) is logging.FileHandler:
        destination = ["file", make_portable_path(handler.baseFilename)]
    elif type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr):
        destination = ["stdout" if handler.stream is sys.stdout else "stderr", ""]
    else:
        return None
    style = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
    return [
        *destination,
        handler.level,
        [formatter._fmt, formatter.datefmt, style.get(type(formatter._style), "%")],
    ]


def _create_handler(stream: str, path: str, level: int, formatter: list[Any]) -> logging.Handler:
    handler: logging.Handler
    if stream == "file":
        handler = logging.FileHandler(path, delay=True)
    else:
        handler = logging.StreamHandler(getattr(sys, stream))
    handler.setLevel(level)
    handler.setFormatter(logging.Formatter(*formatter))
    return handler


class _TimeZone(SettingGroup):
    description = "the time zone"
    module = "time"
    code_names = frozenset({LOCAL_TIME_MARKER})

    @override
    def read_values(self, module: Any) -> SettingValues:
        return {"zone": [*time.tzname, time.timezone, time.altzone]}

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        with suppress(AttributeError):  # Windows has no `tzset`.
            module.tzset()  # `TZ` has been restored with the rest of the environment.


class _Locale(SettingGroup):
    description = "the locale"
    module = "locale"
    packages = ("locale", "calendar", "gettext")
    code_names = frozenset({"strftime", "strptime"})
    # Python takes `LC_CTYPE` from the environment, and leaves these at "C".
    _DEFAULTS = frozendict.fromkeys(("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"), "C")

    @override
    def read_values(self, module: Any) -> SettingValues:
        return {name: module.setlocale(getattr(module, name)) for name in self._DEFAULTS}

    @override
    def make_unchanged_check(self) -> Callable[[], bool]:
        if (module := sys.modules.get(self.module)) is None:
            return super().make_unchanged_check()
        read_categories = partial(module._setlocale, module.LC_ALL)
        categories = read_categories()
        return lambda: read_categories() == categories

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        module.setlocale(getattr(module, name), value)


class _CsvSettings(SettingGroup):
    """The limit on the size of a field, and each registered dialect."""

    description = "the CSV dialects"
    module = "csv"
    packages = ("csv", "_csv")
    _LIMIT_NAME = "field size limit"
    _DEFAULTS = frozendict({_LIMIT_NAME: 131072})
    _STANDARD_DIALECTS = frozenset({"excel", "excel-tab", "unix"})
    _DIALECT_FIELDS = (
        *("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting"),
        *("skipinitialspace", "strict"),
    )

    @override
    def read_values(self, module: Any) -> SettingValues:
        values = {self._LIMIT_NAME: module.field_size_limit()}
        for name in module.list_dialects():
            if name not in self._STANDARD_DIALECTS:
                values[name] = list(attrgetter(*self._DIALECT_FIELDS)(module.get_dialect(name)))
        return values

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        if name == self._LIMIT_NAME:
            module.field_size_limit(value)
        elif value:
            module.register_dialect(name, **dict(zip(self._DIALECT_FIELDS, value, strict=True)))
        elif name in module.list_dialects():
            module.unregister_dialect(name)


class _InterpreterLimits(SettingGroup):
    """These decide only whether code fails, so they are an input only of code that asks for one."""

    description = "the limits of the interpreter"
    module = "sys"
    code_names = frozenset({"getrecursionlimit", "get_int_max_str_digits", "getdefaulttimeout"})
    _DEFAULTS = frozendict(recursion=1000, digits=sys.int_info.default_max_str_digits)

    @override
    def read_values(self, module: Any) -> SettingValues:
        return {
            "recursion": sys.getrecursionlimit(),
            "digits": sys.get_int_max_str_digits(),
            "timeout": socket.getdefaulttimeout(),
        }

    @override
    def write_value(self, module: Any, name: str, value: Any) -> None:
        match name:
            case "recursion":
                sys.setrecursionlimit(value)
            case "digits":
                sys.set_int_max_str_digits(value)
            case _:
                socket.setdefaulttimeout(value)


SETTING_GROUPS: dict[str, SettingGroup] = {
    "matplotlib": _MatplotlibSettings(),
    "pandas": _PandasOptions(),
    "pandas.display": _PandasDisplayOptions(),
    "polars": _PolarsOptions(),
    "numpy": _NumpyErrorHandling(),
    "numpy.printing": _NumpyPrintOptions(),
    "sklearn": _SklearnConfiguration(),
    "torch": _TorchFlags(),
    "decimal": _DecimalContext(),
    "warnings": _WarningFilters(),
    "warnings.ignored": _IgnoredWarnings(),
    "logging": _LoggingConfiguration(),
    "logging.collectors": _LogCollectors(),
    "time": _TimeZone(),
    "locale": _Locale(),
    "csv": _CsvSettings(),
    "sys": _InterpreterLimits(),
}
