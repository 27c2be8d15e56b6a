"""Extensions to click: one-line errors with suggestions, and units that need no quotes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

import click

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.formatting import format_list, format_suggestion

_UNITLESS_OPTION_PATTERN = re.compile(r"--(older-than|max-size)[ =][\d.]+$")


@contextmanager
def convert_usage_errors(program_name: str) -> Iterator[None]:
    """Convert click's errors to one-line `CheckpointError`s that refer to `program_name --help`."""
    help_hint = f" See {program_name} --help."
    try:
        yield
    except click.NoSuchOption as error:
        parameters = error.ctx.command.get_params(error.ctx) if error.ctx else []
        options = [name for parameter in parameters for name in parameter.opts if name[:2] == "--"]
        hint = format_suggestion(error.option_name, options) or help_hint
        raise CheckpointError(f"Unknown option {error.option_name}.{hint}") from None
    except click.ClickException as error:
        raise CheckpointError(error.format_message() + help_hint) from None


class SuggestingGroup(click.Group):
    """A group that suggests the closest match for an unknown command."""

    @override
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.commands and not ctx.resilient_parsing:
            hint = format_suggestion(args[0], self.commands)
            hint = hint or f" The commands are {format_list(self.commands, max_items=None)}."
            raise CheckpointError(f"Unknown command {args[0]!r}.{hint}")
        return super().resolve_command(ctx, args)


class UnitJoiningCommand(click.Command):
    """A command that reads `--older-than 7 days` as `--older-than "7 days"`."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        joined_args: list[str] = []
        for argument in args:
            if argument.isalpha() and _UNITLESS_OPTION_PATTERN.search(" ".join(joined_args[-2:])):
                joined_args[-1] += f" {argument}"
            else:
                joined_args.append(argument)
        return super().parse_args(ctx, joined_args)
