"""``headrace serve``."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from headrace._cli.extras import install_command
from headrace._errors import ConfigError
from headrace._serve.server.settings import Limits, Settings
from headrace._storage.stores import local_path

_PACKAGES = ("onnxruntime", "uvicorn", "uvloop", "httptools", "prometheus_client")
_TOKEN_VARIABLE = "HEADRACE_TOKEN"


def _read_token(file: str | None) -> bytes | None:
    """No message quotes ``file``: somebody may have given the token in its place."""
    if file is not None:
        source = "the --token-file"
        try:
            text = Path(file).read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise ConfigError(f"cannot read {source}: {error.strerror}.") from None
    elif _TOKEN_VARIABLE in os.environ:
        source, text = _TOKEN_VARIABLE, os.environ[_TOKEN_VARIABLE]
    else:
        return None
    if not re.fullmatch("[!-~]+", text.strip()):
        raise ConfigError(
            f"{source} must hold one token of ASCII characters without spaces. Make one with: "
            "openssl rand -hex 32"
        )
    return text.strip().encode()


def settings_of(arguments: Namespace) -> Settings:
    is_local = local_path(arguments.folder) is not None
    return Settings(
        folder=arguments.folder,
        host=arguments.host,
        port=arguments.port,
        name=arguments.name,
        workers=arguments.workers,
        threads=arguments.threads,
        poll_seconds=arguments.poll or (1 if is_local else 5),
        drain_seconds=arguments.drain,
        limits=Limits(arguments.max_body_mib << 20, arguments.max_rows, arguments.timeout),
        token=_read_token(arguments.token_file),
    )


def serve(arguments: Namespace) -> None:
    for name in _PACKAGES:
        if find_spec(name) is None:
            raise ConfigError(
                f"this command needs {name}. Install it with: {install_command('serve')}"
            )
    from headrace._serve.server import routes, supervisor

    supervisor.serve(settings_of(arguments), routes.all_routes(arguments.name))
