"""The parts of `remoteobj.compat.gymnasium`."""
