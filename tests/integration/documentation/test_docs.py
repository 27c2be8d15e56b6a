"""The docs' snippets run, their links resolve, and their tables match the code."""

import inspect
import re
import subprocess
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from notebook_driver import Notebook

import nbcheckpoint
from nbcheckpoint import settings
from nbcheckpoint.management.commands import command_group
from nbcheckpoint.notebook import magic_line

ROOT = Path(__file__).parents[3]
MANUAL = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md"))
PAGES = ["README.md", "CONTRIBUTING.md", *MANUAL]
DIRECTIVE_PATTERN = re.compile(r"<!-- (given|not run|rerun): (\S.*) -->")
ENVIRONMENT_VARIABLES = [
    f"NBCHECKPOINT_{name}" for name in (*settings._PARSERS, *settings._ENVIRONMENT_ONLY_SETTINGS)
]


@cache
def read_page(page):
    return (ROOT / page).read_text("utf-8")


@cache
def parse_page(page):
    return MarkdownIt().enable("table").parse(read_page(page))


def find_inline_tokens(page, token_type):
    return [
        child
        for token in parse_page(page)
        for child in token.children or ()
        if child.type == token_type
    ]


@dataclass
class Snippet:
    language: str
    code: str
    given: str
    expected_output: str = ""


def list_snippets(page):
    """Return the snippets of `page` in the order in which they run, including repetitions."""
    blocks, snippets = [], []
    lines = read_page(page).splitlines()
    for fence in (token for token in parse_page(page) if token.type == "fence" and token.info):
        directives = dict(DIRECTIVE_PATTERN.findall(lines[fence.map[0] - 1]))
        if "not run" in directives:
            continue
        if fence.info == "text":
            snippets += [blocks[int(number) - 1] for number in directives.get("rerun", "").split()]
            snippets[-1] = replace(snippets[-1], expected_output=fence.content)
        else:
            blocks.append(Snippet(fence.info, fence.content, directives.get("given", "")))
            snippets.append(blocks[-1])
    return snippets


class SnippetRunner(Notebook):
    """A notebook that runs each snippet with the method `run_LANGUAGE`."""

    def run_python(self, snippet):
        if not self._manager or snippet.code.startswith("%load_ext"):
            self.start(snippet.given, load_extension=False)
        elif snippet.given:
            self.run(snippet.given)
        result = self.try_run(snippet.code)
        assert not result.died
        assert not result.error or result.error.partition(":")[0] in snippet.expected_output, (
            result.error
        )
        assert "UserWarning" not in result.text
        return f"{result.text}\n{result.error or ''}"

    def run_sh(self, snippet):
        command = ["bash", "-ec", f"{snippet.given}\n{snippet.code}"]
        return subprocess.check_output(command, cwd=self.directory, env=self.env, text=True)

    def run_toml(self, snippet):
        # Use a subdirectory, so that cells do not access the paths and remotes in these settings.
        (directory := self.directory / "configured").mkdir(exist_ok=True)
        (directory / "pyproject.toml").write_text(snippet.code, "utf-8")
        assert settings.read_settings(directory) != replace(
            settings.DEFAULT_SETTINGS, store_directory=directory / ".nbcheckpoint"
        )
        return ""


@pytest.mark.parametrize("page", [*filter(list_snippets, PAGES)])
def test_snippets_run(page, tmp_path, tmp_path_factory):
    runner = SnippetRunner(tmp_path, tmp_path_factory.mktemp("home"))
    try:
        for snippet in list_snippets(page):
            output = getattr(runner, f"run_{snippet.language}")(snippet)
            lines = ".*".join(map(re.escape, snippet.expected_output.splitlines()))
            assert re.search(lines, output, re.DOTALL), output
    finally:
        runner.kill()


def iter_links(page):
    targets = [token.attrs["href"] for token in find_inline_tokens(page, "link_open")]
    targets += [token.attrs["src"] for token in find_inline_tokens(page, "image")]
    for file, _, anchor in (target.partition("#") for target in targets if "://" not in target):
        yield ((ROOT / page).parent / file).resolve() if file else ROOT / page, anchor


def split_sections(page):
    parts = re.split(r"^#+ (.*)\n", read_page(page), flags=re.MULTILINE)
    anchors = (re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in parts[1::2])
    return dict(zip(anchors, parts[2::2], strict=True))


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for path, anchor in iter_links(page):
        assert path.exists()
        assert not anchor or anchor in split_sections(path), path.name


@pytest.mark.parametrize("index", ["README.md", "docs/README.md"])
def test_index_links_to_every_page(index):
    other_pages = {(ROOT / page).resolve() for page in MANUAL if page != index}
    assert other_pages <= dict(iter_links(index)).keys()


def parse_table(page, heading):
    """Return the rows of the table whose first column has `heading`, as lists of cells."""
    [body] = re.findall(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", read_page(page), re.MULTILINE)
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in body.splitlines()]


def index_by_name(rows):
    """Map each name that starts a code span in a row's first cell to that row."""
    named = [(name, row) for row in rows for name in {*re.findall(r"(?:^|, )`([\w-]+)", row[0])}]
    assert max(Counter(name for name, _ in named).values()) == 1
    return dict(named)


def get_option_names(command):
    return {name for param in command.params for name in param.opts if name.startswith("--")}


def test_every_magic_option_is_documented():
    assert index_by_name(parse_table("docs/magic.md", "Option")).keys() == get_option_names(
        magic_line.command
    )


def test_every_step_option_is_documented():
    options = inspect.signature(nbcheckpoint.step).parameters.keys() - {"function"}
    assert index_by_name(parse_table("docs/steps.md", "Option")).keys() == options


def test_every_command_and_its_options_are_documented():
    rows, sections = (
        index_by_name(parse_table("docs/commands.md", "Command")),
        split_sections("docs/commands.md"),
    )
    assert rows.keys() - {"off"} == command_group.commands.keys()
    for name, command in command_group.commands.items():
        row = " ".join(rows[name])
        documented_text = row + "".join(
            sections[anchor] for anchor in re.findall(r"\]\(#(.*?)\)", row)
        )
        assert get_option_names(command) - {"--notebook"} <= {
            *re.findall(r"--[a-z-]+", documented_text)
        }, name


def test_every_setting_is_documented_with_its_key_and_default(tmp_path):
    rows = index_by_name(parse_table("docs/settings.md", "Variable"))
    assert sorted(rows) == sorted(ENVIRONMENT_VARIABLES)
    for name, (field_name, parse) in settings._PARSERS.items():
        _, key, default, _ = rows[f"NBCHECKPOINT_{name}"]
        assert key == f"`{name.lower()}`"
        assert parse(default.split("`")[1], tmp_path) == getattr(
            settings.read_settings(tmp_path), field_name
        )


def test_every_public_name_is_documented():
    manual = "".join(map(read_page, MANUAL))
    names = {*nbcheckpoint.__all__, "map"} - {"load_ipython_extension", "unload_ipython_extension"}
    assert [name for name in names if not re.search(rf"[`@.]{name}\b", manual)] == []


@pytest.mark.parametrize("page", PAGES)
def test_documented_commands_options_and_variables_exist(page):
    assert set(re.findall(r"\bNBCHECKPOINT_[A-Z_]+", read_page(page))) <= set(ENVIRONMENT_VARIABLES)
    for code in (token.content for token in find_inline_tokens(page, "code_inline")):
        options = set(re.findall(r"--[a-z-]+", code))
        if match := re.match(r"(?:%checkpoints|nbcheckpoint) ([a-z]+)", code):
            assert options <= get_option_names(command_group.commands[match[1]]), code
        elif code.startswith(magic_line.MAGIC):
            assert options <= get_option_names(magic_line.command), code
