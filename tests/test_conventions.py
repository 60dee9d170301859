"""The source keeps the conventions of docs/architecture.md that no linter knows."""

import ast
import re

from helpers import TESTS

from tilewright.ops._conv.config import ConvConfig

SOURCE = TESTS.parent / "src" / "tilewright"
PRIVATE_TO_TORCH = re.compile(r"(torch|aten)(\.\w+)*\.(_[^_]|experimental)|.*\._(schema|version)$")


def nodes():
    for file in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            yield file.relative_to(SOURCE), node


def dotted_names(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []


def test_one_package_uses_torchs_private_api():
    users = {
        f.parts[0] for f, node in nodes() if any(map(PRIVATE_TO_TORCH.match, dotted_names(node)))
    }
    assert users == {"_torch"}


def test_only_the_policy_reads_the_mode():
    readers = {str(f) for f, node in nodes() if getattr(node, "attr", None) == "mode"}
    assert readers == {"_tuner/policy.py", "_cli/doctor.py"}  # which only prints it


def test_a_familys_name_is_written_only_where_the_family_is_defined():
    names = {family.name for family in ConvConfig.families()}
    files = {
        str(f) for f, node in nodes() if isinstance(node, ast.Constant) and node.value in names
    }
    # The others name a column's value in someone else's table, and a list of shapes.
    defining = {f"ops/_gemm/families/{name}.py" for name in ("pointer", "tma", "hopper")}
    defining.add("ops/_conv/depthwise.py")
    assert files == defining | {
        "_sweeps/plain_csv.py",
        "_bench/suites.py",
        "_bench/convolutions.py",
    }


def test_each_folder_of_tests_has_its_folder_of_source():
    sources = {str(f.parent.relative_to(SOURCE)) for f in SOURCE.rglob("__init__.py")}
    folders = {str(f.parent.relative_to(TESTS)) for f in TESTS.rglob("test_*.py")}
    assert folders <= {re.sub(r"(^|/)_", r"\1", folder) for folder in sources}


def test_ci_chooses_tests_by_marker_and_not_by_substring():
    """`-k "not t4"` would also leave out every test of int4."""
    script = (TESTS.parent / ".ci" / "run").read_text()
    assert 'scripts/test -m "private_api and not oldest_only"\n' in script and " -k " not in script
