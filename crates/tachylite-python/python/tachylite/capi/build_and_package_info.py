"""What was built."""

from tachylite import _native

package_name = "tachylite"
__version__ = _native.ONNXRUNTIME_VERSION
