"""Files on a mounted disk or in object storage, behind one interface: `Location`."""

from .location import Info, Location, for_each

__all__ = ["Info", "Location", "for_each"]
