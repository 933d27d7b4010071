"""The wheel that HEADRACE_WHEEL names, as a user gets it. `make test-wheel` runs this."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pyarrow
import pytest
from packaging.utils import parse_wheel_filename

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel():
    return Path(os.environ["HEADRACE_WHEEL"])


class User:
    """Has a new environment outside the checkout, and no compiler or other program on the PATH."""

    def __init__(self, home):
        self.home = home
        subprocess.run([sys.executable, "-m", "venv", home / "env"], check=True)
        # Bytecode is written on first use, which is quicker than pip's compiling every module.
        dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        self._variables = {name: x for name, x in os.environ.items() if name not in dropped}
        self._variables["PATH"] = str(home / "env/bin")

    def run(self, *command):
        done = subprocess.run(
            command,
            cwd=self.home,
            env=self._variables,
            capture_output=True,
            text=True,
            timeout=1200,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, requirement):
        self.run("pip", "install", "--no-compile", "--only-binary=:all:", requirement)


@pytest.fixture
def user():
    # pytest would keep these gigabytes in its tmp_path.
    with tempfile.TemporaryDirectory() as home:
        yield User(Path(home))


def test_the_tag_is_manylinux_and_abi3_where_nanobind_allows_it(wheel):
    *_, tags = parse_wheel_filename(wheel.name)
    assert all(tag.platform.startswith("manylinux_") for tag in tags)
    assert all((tag.abi == "abi3") == (sys.version_info >= (3, 12)) for tag in tags)


def test_the_wheel_holds_our_libraries_and_pins_arrows(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        [metadata] = (archive.read(name).decode() for name in names if name.endswith("/METADATA"))
    libraries = sorted(Path(name).name.split(".")[0] for name in names if ".so" in name)
    assert libraries == (["_core", "libheadrace_cuda"] if shutil.which("nvcc") else ["_core"])
    major, minor = divmod(int(pyarrow.cpp_build_info.so_version), 100)
    assert f"Requires-Dist: pyarrow=={major}.{minor}.*" in metadata


def test_the_demo_runs_from_an_install_outside_the_checkout(wheel, user):
    user.install(f"{wheel}[torch]")
    loaded = user.run("python", "-c", "import headrace; print(open('/proc/self/maps').read())")
    assert f"{user.home}/env/" in loaded
    assert str(ROOT) not in loaded

    said = user.run("headrace", "demo", "--output", "first")
    assert (user.home / "first/run/report.html").exists()
    for extra in ("prepare", "export", "serve"):
        assert f"headrace[{extra}]" in said

    user.install("headrace[prepare,export,serve]")
    said = user.run("headrace", "demo", "--output", "second")
    assert "pip install" not in said
    assert "Served score" in said
    assert "Served top 10" in said
