"""The rules between the three packages."""

import ast
import graphlib

import pytest

from tests.helpers import ROOT, run_python

FORBIDDEN_IMPORTS = {
    "schemas": {"beam_jobs", "readers", "apache_beam", "tensorflow", "keras"},
    "beam_jobs": {"tensorflow", "keras"},
    "readers": {"beam_jobs", "apache_beam"},
}
# Each package of beam_jobs may import only those before it.
LAYERS = ["builders", "annotations", "sources", "output", "planning", "tasks", "exports", "cli"]


def list_modules():
    """Returns the path of each of our modules, by its dotted name."""
    paths = [path.relative_to(ROOT) for package in FORBIDDEN_IMPORTS for path in (ROOT / package).rglob("*.py")]
    return {".".join(path.with_suffix("").parts).removesuffix(".__init__"): ROOT / path for path in paths}


def list_imports(path):
    """Yields the dotted name of all that a file imports, at its top or inside a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def find_importers(package):
    """Returns our modules that import the top-level `package`."""
    return {
        module
        for module, path in list_modules().items()
        if any(name.partition(".")[0] == package for name in list_imports(path))
    }


def build_import_graph():
    """Returns the modules of ours that each of our modules imports."""
    modules = list_modules()
    graph = {}
    for module, path in modules.items():
        imported_modules = {name if name in modules else name.rpartition(".")[0] for name in list_imports(path)}
        graph[module] = imported_modules & modules.keys()
    return graph


@pytest.mark.parametrize("package", FORBIDDEN_IMPORTS)
def test_package_has_no_forbidden_import(package):
    importers = {module for forbidden in FORBIDDEN_IMPORTS[package] for module in find_importers(forbidden)}
    assert {module for module in importers if module.partition(".")[0] == package} == set()


def test_only_the_pipeline_and_the_runners_import_beam():
    assert {module.split(".")[1] for module in find_importers("apache_beam")} == {"pipeline", "runners"}


def test_only_tfdata_imports_tensorflow():
    other_importers = {module for module in find_importers("tensorflow") if not module.startswith("readers.tfdata")}
    assert other_importers <= {"readers.loading"}  # for its return type alone


def test_no_import_cycle():
    graph = build_import_graph()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_each_layer_imports_only_lower_layers():
    ranks = {f"beam_jobs.{layer}": rank for rank, layer in enumerate(LAYERS)}

    def get_rank(module):
        return ranks.get(".".join(module.split(".")[:2]))

    upward_imports = [
        (module, imported)
        for module, imported_modules in build_import_graph().items()
        for imported in imported_modules
        if None not in (get_rank(module), get_rank(imported)) and get_rank(imported) > get_rank(module)
    ]
    assert upward_imports == []


PROCESS_STATE_SCRIPT = """
import gc, logging, multiprocessing, os, signal, sys
import apache_beam
from PIL import Image

def get_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    blocked_modules = [name for name, module in sys.modules.items() if module is None]
    library_settings = Image.MAX_IMAGE_PIXELS, multiprocessing.get_start_method(True)
    return library_settings, handlers, blocked_modules, gc.get_threshold(), dict(os.environ), sys.stderr

def record_state(event, arguments):
    if event == "open" and ".tfrecord" in str(arguments[0]):
        states.append(get_state())

initial_state = get_state()
log_handlers = list(logging.getLogger().handlers)
states = []
sys.addaudithook(record_state)
import beam_jobs, readers
beam_jobs.convert("sample", beam_options=["--runner=direct"])
readers.verify("sample", deep=True)
assert states
assert all(state == initial_state for state in [*states, get_state()])
assert logging.getLogger().handlers == log_handlers
"""


def test_the_callers_process_is_unchanged_even_during_a_run():
    run_python(PROCESS_STATE_SCRIPT)


def test_the_numpy_readers_import_neither_tensorflow_nor_beam():
    run_python("import beam_jobs; beam_jobs.convert('sample')")
    code = """
import readers, sys
readers.preprocess("sample", readers.records("sample")[0].image)
readers.verify("sample", deep=True), readers.inspect("sample"), readers.info("sample")
print({"tensorflow", "apache_beam"} & set(sys.modules))
"""
    assert run_python(code) == "set()\n"
