"""Python imports this as it starts, where `gpufeed run` or `gpufeed.patch()` has put its folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import json
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if path != _HERE]

_given = json.loads(os.environ.get("GPUFEED_PATCH", "{}"))
# A script may start the Python of another environment, which lacks what gpufeed needs.
if _given.get("prefix") == sys.prefix:
    sys.path.insert(0, os.path.normpath(os.path.join(_HERE, *[os.pardir] * 4)))
    importlib.import_module("gpufeed")
    del sys.path[0]
    from gpufeed.tools.run.environment import Options
    from gpufeed.tools.run.patching import start

    start(Options(**_given["options"]))

# This file has hidden any other of its name.
if (_spec := importlib.machinery.PathFinder.find_spec(__name__)) and _spec.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
