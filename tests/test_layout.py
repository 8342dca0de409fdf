"""The packages of reloader/ depend on each other one way, and only through what each exports.

A part is a package or a single module directly under reloader/. The checks read the source, and import none of it.
"""

import ast
from typing import NamedTuple

import pytest

from tests.support import ROOT

# A part may import only from the layers below its own. The single modules that are not named here come last.
LAYERS = [
    {"__init__"},
    {"lightning", "_lightning", "transformers", "_transformers"},
    {"accelerate", "_accelerate"},
    {"_predict"},
    {"_sharding"},
    {"_inspect", "_outputs"},
    {"_loaders", "_ranks"},
]
# The only imports within a layer: each pair is a user and what it uses.
WITHIN_A_LAYER = {
    ("lightning", "_lightning"),
    ("transformers", "_transformers"),
    ("accelerate", "_accelerate"),
    ("_modes", "_errors"),
    ("_adapting", "_errors"),
}
# Another library's private names that one of our classes also happens to have: each pair is a module and a name.
NAMESAKES = {("_lightning/internals.py", "_iterator"), ("_loaders/access.py", "_workers")}


class Module(NamedTuple):
    # From reloader/, as in "_ranks/board.py".
    path: str
    tree: ast.Module

    @property
    def part(self):
        return self.path.split("/")[0].removesuffix(".py")

    def nodes(self, *types):
        return [node for node in ast.walk(self.tree) if isinstance(node, types)]


class Import(NamedTuple):
    where: str
    user: str
    part: str
    # What is taken from the part: nothing, one name, or a path through its modules.
    names: list[str]

    def __str__(self):
        return f"{self.where} imports {'.'.join([self.part, *self.names])}"


def parse(sources):
    return [Module(path, ast.parse(text)) for path, text in sources.items()]


def packages(modules):
    return {module.part for module in modules if "/" in module.path}


def imported_paths(module, node):
    """The full path of each thing that an import statement names."""
    if isinstance(node, ast.Import):
        return [alias.name.split(".") for alias in node.names]
    origin = []
    if node.level:
        origin += ["reloader", *module.path.split("/")][: -node.level]
    if node.module:
        origin += node.module.split(".")
    return [[*origin, alias.name] for alias in node.names]


def imports_between_parts(modules):
    """Also those inside functions and under `TYPE_CHECKING`."""
    parts = {module.part for module in modules}
    for module in modules:
        for node in module.nodes(ast.Import, ast.ImportFrom):
            for library, *path in imported_paths(module, node):
                if library != "reloader":
                    continue
                if not path or path[0] not in parts:
                    path = ["__init__", *path]
                if path[0] != module.part:
                    yield Import(f"{module.path}:{node.lineno}", module.part, path[0], path[1:])


def depth(part):
    return next((number for number, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def imports_the_wrong_way(modules):
    return [
        str(each)
        for each in imports_between_parts(modules)
        if depth(each.part) <= depth(each.user) and (each.user, each.part) not in WITHIN_A_LAYER
    ]


def exports(modules, package):
    for module in modules:
        if module.path == f"{package}/__init__.py":
            for node in module.nodes(ast.Assign):
                if ast.unparse(node.targets[0]) == "__all__":
                    return ast.literal_eval(node.value)
    return []


def imports_of_what_is_not_exported(modules):
    """Importing a package itself counts too, since every name in it is then within reach."""
    exported = {package: exports(modules, package) for package in packages(modules)}
    return [
        str(each)
        for each in imports_between_parts(modules)
        if each.part in exported and ".".join(each.names) not in exported[each.part]
    ]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_on_self(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls")


def members(definition):
    """The names of a class's methods, fields and instance attributes."""
    for statement in definition.body:
        if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield statement.name
        elif isinstance(statement, ast.AnnAssign):
            yield ast.unparse(statement.target)
        elif isinstance(statement, ast.Assign):
            yield from map(ast.unparse, statement.targets)
    for node in ast.walk(definition):
        if is_on_self(node) and isinstance(node.ctx, ast.Store):
            yield node.attr


def owners_of_private_names(modules):
    owners = {}
    for module in modules:
        for definition in module.nodes(ast.ClassDef):
            for name in filter(is_private, members(definition)):
                owners.setdefault(name, set()).add(module.part)
    return owners


def attribute_name(node):
    """The name in `thing.name` or `getattr(thing, "name")`, or None."""
    if isinstance(node, ast.Attribute):
        return node.attr
    if ast.unparse(node.func) in ("getattr", "hasattr", "setattr") and isinstance(node.args[1], ast.Constant):
        return node.args[1].value
    return None


def uses_of_private_attributes(modules):
    """It goes by names, not types: a name that the part's own classes also define counts as its own."""
    owners = owners_of_private_names(modules)
    found = []
    for module in modules:
        for node in module.nodes(ast.Attribute, ast.Call):
            name = attribute_name(node)
            if name in owners and module.part not in owners[name] and (module.path, name) not in NAMESAKES:
                found.append(f"{module.path}:{node.lineno} uses {name} of {', '.join(sorted(owners[name]))}")
    return found


@pytest.fixture(scope="module")
def modules():
    folder = ROOT / "reloader"
    paths = sorted(folder.rglob("*.py"))
    return parse({path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in paths})


def test_every_package_has_a_layer(modules):
    assert packages(modules)
    assert packages(modules) <= set().union(*LAYERS)


def test_imports_run_one_way(modules):
    assert imports_the_wrong_way(modules) == []


def test_a_package_is_used_only_through_its_exports(modules):
    assert imports_of_what_is_not_exported(modules) == []


def test_no_package_uses_anothers_private_attributes(modules):
    assert uses_of_private_attributes(modules) == []


CHECKS = [imports_the_wrong_way, imports_of_what_is_not_exported, uses_of_private_attributes]
TIDY_LIBRARY = {
    "_errors.py": "class Error(Exception): ...",
    "_loaders/__init__.py": "__all__ = ['describe']",
    "_ranks/__init__.py": "from reloader._ranks.channel import Channel, helper\n__all__ = ['Channel']",
    "_ranks/channel.py": "class Channel:\n  def _send(self):\n    self._link = None",
    "_sharding/__init__.py": "from reloader._ranks import Channel\n__all__ = ['distribute']",
}


@pytest.mark.parametrize(
    ("check", "path", "source"),
    [
        (imports_the_wrong_way, "_ranks/new.py", "from reloader._sharding import distribute"),
        (imports_the_wrong_way, "_ranks/new.py", "def late(): from .._sharding import distribute"),
        (imports_the_wrong_way, "_ranks/new.py", "from reloader._loaders import describe"),
        (imports_the_wrong_way, "_ranks/new.py", "from reloader import distribute"),
        (imports_the_wrong_way, "_single.py", "from reloader._ranks import Channel"),
        (imports_of_what_is_not_exported, "_sharding/new.py", "from reloader._ranks import helper"),
        (imports_of_what_is_not_exported, "_sharding/new.py", "from reloader._ranks.channel import Channel"),
        (imports_of_what_is_not_exported, "_sharding/new.py", "import reloader._ranks.channel"),
        (imports_of_what_is_not_exported, "_sharding/new.py", "from reloader import _ranks"),
        (uses_of_private_attributes, "_sharding/new.py", "channel._link"),
        (uses_of_private_attributes, "_sharding/new.py", "getattr(channel, '_link')"),
        (uses_of_private_attributes, "_sharding/new.py", "class Mine(Channel):\n  def go(self): self._send()"),
    ],
)
def test_each_check_finds_its_fault_and_no_other(check, path, source):
    assert check(parse(TIDY_LIBRARY)) == []
    faulty = parse(TIDY_LIBRARY | {path: source})
    assert [each for each in CHECKS if each(faulty)] == [check]
    assert check(faulty)[0].startswith(f"{path}:")
