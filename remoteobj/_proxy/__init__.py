"""Runs in the caller: proxies, pools, references and streams."""
