"""`python -m phi`."""

from phi.cli import main

if __name__ == "__main__":
    main()
