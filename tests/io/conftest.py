from tests.support.pixels import engine, one_thread

__all__ = ["engine", "one_thread"]
