"""The parts of `remoteobj.compat.trl`."""
