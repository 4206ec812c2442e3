"""remoteobj beside its peers, on the same envs and actions: `make bench`."""
