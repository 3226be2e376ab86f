"""`python -m gpufeed`."""

from gpufeed.cli import main

if __name__ == "__main__":
    main()
