"""Looking at data before training: the work behind `gpufeed check`, `gpufeed preview` and `gpufeed init`."""
