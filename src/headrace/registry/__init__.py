"""The models that a server has. A protocol asks for one by name, and holds a lease on it while it answers."""

from headrace.registry.loader import Lease, Loader
from headrace.registry.model import Attachment, Model
from headrace.registry.registry import Registry
from headrace.registry.slot import Slot

__all__ = ["Attachment", "Lease", "Loader", "Model", "Registry", "Slot"]
