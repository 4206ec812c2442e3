"""Copies a running worker by forking it, for snapshots and clones; and private working folders."""
