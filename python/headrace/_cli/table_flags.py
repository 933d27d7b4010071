"""The arguments of ``headrace tables``."""

from __future__ import annotations

from typing import Any

from headrace._cli.flags import JSON_HELP, SOURCE_HELP, add_command, add_list, add_output


def add_table_commands(commands: Any) -> None:
    tables = commands.add_parser(
        "tables",
        help="list, dump, import and erase embedding rows",
        description="Read and edit the embedding tables of a run, an export or saved tables.",
    )
    actions = tables.add_subparsers(dest="action", required=True, title="actions")
    listing = add_command(
        actions, "list", "tables:list_tables", "list the embedding tables with their sizes"
    )
    dump = add_command(
        actions,
        "dump",
        "tables:dump",
        "write a table's ids and rows to Parquet",
        "The file has the columns id and row.",
    )
    importing = add_command(
        actions,
        "import",
        "tables:import_rows",
        "set a table's rows from a file, such as pretrained vectors",
        "It changes FOLDER in place.",
    )
    erase = add_command(
        actions,
        "erase",
        "tables:erase",
        "remove ids and their rows from all of a feature's tables",
        "It changes FOLDER in place, checkpoints included. Give one of --ids, --text and --data.",
    )
    for parser in (listing, dump, importing, erase):
        parser.add_argument(
            "folder", metavar="FOLDER", help="a run, an export or saved tables; a path or a URI"
        )
    for parser in (dump, importing, erase):
        parser.add_argument(
            "--table",
            required=True,
            metavar="NAME",
            help="the name of a table, or of a feature that reads it",
        )
    listing.add_argument("--json", action="store_true", help=JSON_HELP)
    add_output(dump, "FILE.parquet")
    add_list(importing, "--data", "SOURCE", f"the ids and their rows: {SOURCE_HELP}", required=True)
    importing.add_argument(
        "--row-column",
        default="row",
        metavar="COLUMN",
        help="the column of --data with the rows, as lists of numbers; default: row",
    )
    which = erase.add_mutually_exclusive_group(required=True)
    add_list(which, "--ids", "ID", "the ids to erase, as the training data spells them")
    add_list(
        which,
        "--text",
        "TEXT",
        "ids to erase that are text even if they look like integers, so that none is taken "
        "for a stored id",
    )
    add_list(which, "--data", "SOURCE", f"data with a column of ids to erase: {SOURCE_HELP}")
    for parser in (importing, erase):
        parser.add_argument(
            "--id-column",
            default="id",
            metavar="COLUMN",
            help="the column of --data with the ids; default: id",
        )
        parser.add_argument(
            "--stored",
            action="store_true",
            help="take the ids as the table stores them and dump writes them, without hashing or "
            "conversion",
        )
