"""Tachylite under onnxruntime's name.

Subpackages such as `quantization` come from the real onnxruntime if it is installed, and their
sessions are then Tachylite's. The modules beside this one are for when it is not.
"""

import sys

from tachylite import *  # noqa: F403
from tachylite import _native, _stand_in, capi

__version__ = version = _native.ONNXRUNTIME_VERSION
package_name = "tachylite"
cuda_version = ""

sys.modules[f"{__name__}.capi"] = capi
sys.modules.update({f"{__name__}.capi.{name}": getattr(capi, name) for name in capi.__all__})

if real := _stand_in.real_package():
    __path__.insert(0, str(real))  # noqa: F405
