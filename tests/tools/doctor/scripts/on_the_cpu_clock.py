"""The doctor's side of a watched script, with CPU time as the clock, so that a busy machine changes no finding."""

import time

time.perf_counter = time.process_time

from gpufeed.tools.doctor.watch.run import main  # noqa: E402

main()
