"""Starts the simulation in a process as soon as it has imported torch. Those that never do stay quick to start."""

import atexit
import json
import os
import sys

_simulations = []  # a reference, so that the simulation lasts as long as the process


class _AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)))
        execute = spec.loader.exec_module

        def execute_and_simulate(module):
            execute(module)
            from support.simulated_cuda import VARIABLE, simulate

            _simulations.append(simulate(**json.loads(os.environ[VARIABLE])))
            _simulations[-1].__enter__()
            atexit.register(_simulations[-1].__exit__, None, None, None)  # later, its modules are gone

        spec.loader.exec_module = execute_and_simulate
        return spec


sys.meta_path.insert(0, _AfterTorch())
