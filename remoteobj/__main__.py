"""The entry point of `python -m remoteobj`. The command itself is in `_cli.py`."""

from remoteobj._cli import main

if __name__ == "__main__":
    main()
