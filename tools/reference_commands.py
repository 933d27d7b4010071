"""Generates the reference of the commands from the argparse parser."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator

from reference_markdown import TABLE_STYLE, table

from headrace._cli.main import _parser


def commands(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    """The parsers of all commands below ``parser``, each before its own subcommands."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield command
                yield from commands(command)


def arguments(container: argparse._ArgumentGroup) -> list[argparse.Action]:
    hidden = (argparse._HelpAction, argparse._SubParsersAction)
    return [action for action in container._group_actions if not isinstance(action, hidden)]


def _prose(text: str | None) -> str:
    """Help text as Markdown. Flags and backslashes become code."""
    return re.sub(r"--[a-z][\w-]*(?: '')?|\\\w", r"`\g<0>`", text or "")


def _spelling(action: argparse.Action) -> str:
    """The argument as it is typed, such as ``--data SOURCE...``."""
    value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
    if action.nargs in ("+", "*", argparse.REMAINDER):
        value += "..."
    return "<br>".join(f"`{f'{flag} {value}'.strip()}`" for flag in action.option_strings or [""])


def _table(actions: list[argparse.Action]) -> str:
    rows = []
    for action in actions:
        text = _prose(action.help)
        meaning = f"{text[:1].upper()}{text[1:]}."
        if action.choices:
            meaning += f" Values: {', '.join(f'`{choice}`' for choice in action.choices)}."
        if action.required and action.nargs not in ("*", argparse.REMAINDER):
            meaning += " **Required.**"
        rows.append([_spelling(action), meaning])
    return table(["Argument", "Meaning"], rows)


def commands_page() -> str:
    blocks = [TABLE_STYLE]
    # Several commands share a group of flags. Only the first of them shows its table.
    shown_under: dict[str, str] = {}
    for command in commands(_parser()):
        blocks += [f"{'#' * len(command.prog.split())} {command.prog}", _prose(command.description)]
        positionals, options, *groups = command._action_groups
        if actions := arguments(positionals) + arguments(options):
            blocks.append(_table(actions))
        for group in filter(arguments, groups):
            flags = _table(arguments(group))
            first = shown_under.setdefault(flags, command.prog)
            title = f"**Flags for {group.title}**"
            if first == command.prog:
                blocks += [f"{title}. {_prose(group.description)}", flags]
            else:
                blocks.append(f"{title} are those of [{first}](#{first.replace(' ', '-')}).")
    return "\n\n".join(blocks)
