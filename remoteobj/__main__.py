"""`python -m remoteobj`."""

from remoteobj._tune import main

if __name__ == "__main__":
    main()
