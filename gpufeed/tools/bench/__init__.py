"""Compare gpufeed with the stock loader on the same work. `timing` describes the method."""
