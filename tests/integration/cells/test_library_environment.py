"""The environment variables that a third-party library reads on behalf of a cell."""

import pytest
from kernel_pair import RerunCase

LIBRARY_SETUP = """
    os.makedirs('libs/reader-1.dist-info')
    Path('libs/reader-1.dist-info/RECORD').write_text('reader/__init__.py,,')
    os.makedirs('libs/reader')
    Path('libs/reader/__init__.py').write_text('''
    import os
    __version__ = "1"
    STYLE = os.environ.get("TABLE_STYLE"), os.environ.get("READER_" + "WIDTH")
    def get_language(): return os.getenv("TEXT_LANGUAGE")
    def get_paths(): return [bool(os.getenv(name)) for name in ("HOME", "SLURM_JOB_ID", "DATA_ROOT")]
    def call_native(): return os.popen("printenv ENGINE_MODE").read()
    def clear_temporarily():
        saved = os.environ.copy(); os.environ.clear(); os.environ.update(saved)
    def expand(name): return os.getenv(name)
    def get_mode(): return os.getenv("READER_MODE"), bool(os.getenv("READER_TIMEOUT"))
    def has_job(): return "READER_JOB" in os.environ
    def list_options(): return [value for key, value in os.environ.items() if "READER_" in key]
    ''')
"""
IMPORTS = "import os, sys; sys.path.append('libs'); import reader\n"
# As with `load_dotenv` or a shell's `export`, no cell assigns the variable by its name.
EXPORT = "def export(name, value): os.environ.__setitem__(name, value)\n"
OTHER_MACHINE = """
os.symlink(os.path.expanduser('~/.local'), '.local')  # It has the signing secret.
export('SLURM_JOB_ID', '2'); export('HOME', os.getcwd()); export('DATA_ROOT', os.getcwd() + '/a')
"""
SETTINGS = """
from pydantic_settings import BaseSettings
class Settings(BaseSettings, env_prefix='app_'): size: int = 0
"""
STEP = "import nbcheckpoint\n@nbcheckpoint.step\ndef get_mode(): return reader.get_mode()\n"


def create_case(setup, change, body, reason=""):
    setup = IMPORTS + EXPORT + setup
    new_setup = f"{setup}\n{change}"
    return RerunCase(setup, body, "y", new_setup, reason=reason, file_setup=LIBRARY_SETUP)


def create_import_case(change, reason, late_setup=""):
    """Return a case in which the second kernel runs `change` before it imports the library."""
    setup = f"{IMPORTS}{EXPORT}{late_setup}"
    new_setup = f"import os\n{EXPORT}{change}\n{IMPORTS}"
    body = "y = reader.STYLE"
    return RerunCase(setup, body, "y", new_setup, reason=reason, file_setup=LIBRARY_SETUP)


MISS_CASES = {
    "name from the user": create_case("", "export('STAGE', '1')", "y = reader.expand('STAGE')", "$STAGE"),
    "assignment": create_case("", "os.environ['READER_MODE'] = '1'", "y = reader.get_mode()", "$READER_MODE"),
    "magic": create_case("", "%env READER_MODE=1", "y = reader.get_mode()", "$READER_MODE"),
    "update": create_case("", "os.environ.update(READER_MODE='1')", "y = reader.get_mode()", "$READER_MODE"),
    "iteration": create_case("", "os.environ['READER_A'] = '1'", "y = reader.list_options()", "$READER_*"),
    "step": create_case(STEP, "os.environ['READER_MODE'] = '1'", "y = get_mode()", "$READER_MODE"),
    "restored environment": create_case("export('STAGE', '1')", "export('STAGE', '2')", "reader.clear_temporarily(); y = os.getenv('STAGE')", "$STAGE"),
    "exported": create_case("", "export('TEXT_LANGUAGE', '1')", "y = reader.get_language()", "$TEXT_LANGUAGE"),
    "read at import": create_import_case("export('TABLE_STYLE', '1')", "$TABLE_STYLE"),
    "computed at import": create_import_case("export('READER_WIDTH', '1')", "$READER_*"),
    "assigned after import": create_import_case("export('TABLE_STYLE', '1')", "$TABLE_STYLE", late_setup="export('TABLE_STYLE', '1')"),
    "program": create_case("", "os.environ['ENGINE_MODE'] = '1'", "y = reader.call_native()", "the environment"),
    "pydantic-settings": create_case(SETTINGS, "export('APP_SIZE', '1')", "y = Settings().size", "$APP_SIZE"),
}  # fmt: skip
HIT_CASES = {
    "inherited value": create_case("export('READER_JOB', '1')", "export('READER_JOB', '2')", "y = reader.has_job()"),
    "other machine": create_case("export('SLURM_JOB_ID', '1'); export('DATA_ROOT', os.path.expanduser('~/a'))", OTHER_MACHINE, "y = reader.get_paths()"),
    "credential of a program": create_case("", "os.environ['ENGINE_TOKEN'] = '1'", "y = reader.call_native()"),
    "timeout": create_case("os.environ['READER_TIMEOUT'] = '1'", "os.environ['READER_TIMEOUT'] = '2'", "y = reader.get_mode()"),
    "iteration": create_case("", "os.environ['OTHER'] = '1'", "y = reader.list_options()"),
    "own assignment": create_case(STEP, "", "os.environ['READER_MODE'] = '1'\ny = get_mode()"),
}  # fmt: skip


@pytest.mark.parametrize("case", MISS_CASES.values(), ids=MISS_CASES)
def test_changed_variable_causes_a_miss(kernels, case):
    kernels.assert_misses(case)


@pytest.mark.parametrize("case", HIT_CASES.values(), ids=HIT_CASES)
def test_other_variables_are_no_inputs(kernels, case):
    kernels.assert_hits(case)


def test_hit_does_not_repeat_the_restoration_of_the_environment(kernels):
    case = create_case("export('STAGE', '1')", "export('STAGE', '2')", "reader.clear_temporarily()")
    case.expression = "os.environ['STAGE']"
    kernels.assert_hits(case)


def test_step_misses_after_a_change_within_one_cell(kernels):
    kernel = kernels.first
    kernels.reset(kernel, kernels.create_directory(LIBRARY_SETUP))
    kernel.run(IMPORTS + STEP)
    kernel.run(
        "modes = []\nfor mode in '1112':\n os.environ['READER_MODE'] = mode\n"
        " modes.append(get_mode()[0])"
    )
    assert kernel.evaluate("''.join(modes)") == "1112"
