"""`python -m remoteobj`."""

from remoteobj._cli import main

if __name__ == "__main__":
    main()
