"""The release number, readable without the cost of importing package metadata."""

__version__ = "0.1.0"
