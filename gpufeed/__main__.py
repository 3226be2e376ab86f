"""`python -m gpufeed`."""

from gpufeed.tools.cli import main

if __name__ == "__main__":
    main()
