"""Print the engines' trials beside the DALI in a folder. Arguments: the folder, a trial's seconds, the engines."""

import dataclasses
import json
import multiprocessing
import sys

folder, seconds, *engines = sys.argv[1:]
sys.path.insert(0, folder)
sys.modules.pop("nvidia", None)

from gpufeed.base.devices import CPU  # noqa: E402
from gpufeed.tools.doctor import isolation  # noqa: E402

forking = multiprocessing.get_context("fork")  # which spares each of the trials' processes its imports
multiprocessing.get_context = lambda method=None: forking
isolation._TRIAL_SECONDS = float(seconds)
print(json.dumps([dataclasses.asdict(trial) for trial in isolation.isolated_trials(CPU, engines)]))
