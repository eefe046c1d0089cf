"""headrace as a Python-based back end of Triton. The package must be installed for Triton's Python."""

from headrace.protocols.triton.backend.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
