"""`python -m tensorkiln` is the `kiln` command."""

from tensorkiln.cli import main

if __name__ == "__main__":
    main()
