"""What can be checked of the manual without LVM. Its scripts are run by the lab and cluster tests."""

import ast
import re
import shlex

import jsonschema
import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from csi_driver import config
from csi_driver.capacity.account import Part
from csi_driver.cli.main import main
from csi_driver.diagnostics import abilities
from csi_driver.metadata import volume_tags
from csi_driver.metadata.states import TRANSITIONS, State
from csi_driver.volumes import info
from tests import manual
from tests.manual import PAGES, ROOT

DOCS = ROOT / "docs"
_COMMAND = re.compile(r"(?:^ {4}|^|\| |-- |<\()headroom ([a-z][^#>&\n]*)", re.MULTILINE)


@pytest.mark.parametrize("of", ["config", "info"])
def test_the_published_schemas_are_current(of):
    assert CliRunner().invoke(main, ["schema", of]).stdout == (DOCS / f"schemas/{of}.json").read_text()


def test_each_configuration_loads_and_suits_the_schema(tmp_path):
    examples = [each for each in manual.blocks("yaml") if re.match("classes|defaultClass", each)]
    assert len(examples) >= 2
    for example in examples:
        (tmp_path / "config").write_text(example)
        assert config.load(tmp_path / "config").default_class == "safe"
        jsonschema.validate(YAML(typ="safe").load(example), config.schema())


def test_each_command_parses():
    lines = [line for page in PAGES for line in _COMMAND.findall(page.read_text()) if "[" not in line]
    for line in lines:
        name, *words = shlex.split(line.removesuffix(")"))
        main.commands[name].make_context(name, words)
    assert {line.split()[0] for line in lines} >= {
        "serve",
        "capacity",
        "volumes",
        "explain",
        "check",
        "adopt",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (path or page.name)).read_text()
        headings = {
            each.lower().replace(" ", "-").replace("'", "")
            for each in re.findall("^#+ (.*)", text, re.MULTILINE)
        }
        assert not anchor or anchor in headings, (path, anchor)
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("configuration", [option.opts[0] for option in main.commands["serve"].params]),
        ("commands", [part.value for part in Part if part is not Part.AVAILABLE]),
        ("interface", [*abilities.FEATURES, *info.schema()["$defs"]["Info"]["properties"]]),
        ("format", [*volume_tags.Record.__struct_encode_fields__, *State]),
    ],
)
def test_no_public_name_is_left_out(page, names):
    text = (DOCS / f"{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_dashboard_and_the_alerts_read_documented_metrics():
    files = "".join(file.read_text() for file in (ROOT / "charts/headroom/files").iterdir())
    read = {name.removesuffix("_bucket") for name in re.findall(r"headroom_\w+", files)}
    assert read
    assert read <= set(re.findall(r"headroom_\w+", (DOCS / "monitoring.md").read_text()))


def test_the_diagram_of_states_is_the_table():
    drawn = re.findall(r"(\S+) --> (\S+): (\w+)", manual.block("stateDiagram"))
    assert sorted(drawn) == sorted(
        (source or "[*]", transition.target or "[*]", event.name)
        for event, transition in TRANSITIONS.items()
        for source in transition.sources
    )


def test_each_file_that_the_guides_name_exists():
    text = (DOCS / "architecture.md").read_text() + (ROOT / "CONTRIBUTING.md").read_text()
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", text)
    assert len(paths) > 15
    assert [
        path for path in paths if not (ROOT / "csi_driver" / path).exists() and not (ROOT / path).exists()
    ] == []


def test_no_message_sends_its_reader_to_the_manual():
    """The image does not have it."""
    trees = [ast.parse(file.read_text()) for file in (manual.ROOT / "csi_driver").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    assert len(texts) > 1000
    assert not [text for text in texts if "docs/" in text]
