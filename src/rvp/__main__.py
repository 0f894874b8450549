"""`python -m rvp` is the `rvp` command."""

from rvp.cli.main import main

if __name__ == "__main__":
    main()
