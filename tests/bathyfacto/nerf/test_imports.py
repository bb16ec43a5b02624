import ast
from pathlib import Path

ROOT = Path(__file__).parents[3]


def find_eager_imports(module, names):
    """Add to `names` the modules that loading `module` imports at top level, recursively within this project."""
    path = (ROOT / module.replace(".", "/")).with_suffix(".py")
    if module not in names:
        names.add(module)
        for node in ast.parse(path.read_text()).body if path.is_file() else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                parent = [node.module] if isinstance(node, ast.ImportFrom) else []
                for name in parent + [".".join([*parent, alias.name]) for alias in node.names]:
                    find_eager_imports(name, names)
    return names


def test_training_imports_none_of_pycolmap_rasterio_and_open3d():
    names = find_eager_imports("bathyfacto.workflow.training", set())
    assert {"water_splat.seeds.fitting", "bathyfacto.nerf.surface.cpu", "data_adapters.prepare", "numba"} < names
    assert not {"pycolmap", "rasterio", "open3d"} & {name.partition(".")[0] for name in names}
