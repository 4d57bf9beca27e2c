"""The process of one part: FUNCTION FOLDER DEADLINE. `parts.py` starts it."""

import faulthandler
import importlib
import sys
from pathlib import Path

from device_checks.parts import SKIPPED

if __name__ == "__main__":
    function, folder, seconds = sys.argv[1:]
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(seconds) - 3)  # a part that hangs shows where, before it is killed

    from device_checks import workload

    module, name = function.split(":")
    print(workload.describe_machine())
    try:
        getattr(importlib.import_module(f"device_checks.{module}"), name)(Path(folder), workload.DEVICE)
    except workload.Skipped as reason:
        print(reason)
        sys.exit(SKIPPED)
