"""Bytes, wherever they lie: on a local disk or behind a URL."""

from .file import File, Folder, Status

__all__ = ["File", "Folder", "Status"]
