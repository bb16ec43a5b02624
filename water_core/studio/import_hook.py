"""Lets Nerfstudio 1.1.5 be imported with torch 2.16, which has no `torch.jit.script`.

Nerfstudio and nerfacc decorate a few functions with it at import, and these are correct without it. `ns-train` imports
both before any plugin, so `bathyfacto.pth` runs this module at interpreter start-up. It must import nothing slow.
"""

import sys
import warnings


class _JitScriptFinder:
    """Finds no module. It supplies the decorator just before a package that needs it is loaded."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in ("nerfstudio.cameras.camera_utils", "nerfacc"):
            import torch

            vars(torch.jit).setdefault("script", lambda function: function)


sys.meta_path.insert(0, _JitScriptFinder)
# Their docstrings have invalid escape sequences, which Python reports whenever it compiles them.
warnings.filterwarnings("ignore", category=SyntaxWarning, module=r".*(nerfstudio|nerfacc)")
# Users of the ns-* commands cannot act on how Nerfstudio calls torch.
warnings.filterwarnings("ignore", category=FutureWarning, module="nerfstudio")
warnings.filterwarnings("ignore", "Converting a tensor with requires_grad", module="nerfstudio")
