"""The parts of ckptd that need no torch: format, storage, catalog and daemon."""

__version__ = "0.1.0"
