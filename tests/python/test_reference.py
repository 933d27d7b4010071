"""The generated reference describes every public name, flag and YAML key."""

import argparse
import importlib
import sys

import griffe
import pytest

from conftest import ROOT
from headrace._cli.main import _parser


def extends_a_framework(kind):
    """PyTorch and Keras describe the methods that such a class overrides."""
    bases = [base.canonical_path for each in (kind, *kind.mro()) for base in each.bases]
    return any(base.startswith(("torch.", "keras.")) for base in bases)


def generator(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(ROOT / "tools"), *sys.path])
        return importlib.import_module(f"reference_{name}")


@pytest.fixture(scope="module")
def public_modules():
    def below(module):
        yield module
        for name, inner in module.members.items():
            if isinstance(inner, griffe.Module) and not name.startswith("_"):
                yield from below(inner)

    package = griffe.load("headrace", search_paths=[ROOT / "python"], allow_inspection=False)
    return list(below(package))


def test_every_public_module_is_in_the_reference(public_modules):
    assert {module.path for module in public_modules} == set(generator("python").MODULES)


def test_every_public_name_has_a_docstring(public_modules):
    names = [module[name] for module in public_modules for name in module.exports]
    methods = [
        member
        for each in names
        if each.is_class and not extends_a_framework(each)
        for name, member in each.all_members.items()
        if not name.startswith("_") and (member.is_function or "property" in member.labels)
    ]
    assert "headrace.metrics.AUC.update" in [each.path for each in methods]
    assert [each.path for each in [*public_modules, *names, *methods] if not each.docstring] == []


def test_every_command_and_flag_has_help_with_its_default():
    commands = generator("commands")
    for command in commands.commands(_parser()):
        assert command.description, command.prog
        assert "usage:" in command.format_help()
        for action in (x for group in command._action_groups for x in commands.arguments(group)):
            where = f"{command.prog}: {action.dest}"
            assert action.help, where
            assert not action.help.startswith("default"), where
            if action.default == argparse.SUPPRESS or isinstance(action.default, bool):
                continue
            if action.default not in (None, [], ()):
                default = action.default[0] if isinstance(action.default, list) else action.default
                assert f"default: {default}" in action.help, where


def test_every_yaml_key_has_a_meaning():
    yaml = generator("yaml")
    keys = {
        f"{path}.{key}": yaml.meanings(kind).get(key)
        for path, kind, schema in yaml.sections()
        for key in schema["properties"]
    }
    assert {"csv.separator", "features.NAME.type", "training.stopping.holdout"} <= keys.keys()
    assert [key for key, meaning in keys.items() if not meaning] == []


@pytest.mark.parametrize(
    ("page", "texts"),
    [
        (
            "commands",
            [
                "\n## headrace train\n",
                "\n### headrace tables erase\n",
                "| `--events SOURCE...` | The event log",
            ],
        ),
        (
            "yaml",
            [
                "| `lanes` | integer ≥&nbsp;1, ≤&nbsp;4,096 | `null` |",
                "| `negative_rate` | number &gt;&nbsp;0, ≤&nbsp;1 | `1.0` |",
                "| `eviction` | `lru`, `lfu` | `lru` |",
                # The command's default, which differs from that of the classes.
                "| `layer_norm` | `true` |",
                "](../gpu.md)",
            ],
        ),
    ],
)
def test_the_hook_fills_the_page(page, texts):
    filled = generator("hook").on_page_markdown((ROOT / f"docs/reference/{page}.md").read_text())
    assert [text for text in texts if text not in filled] == []
