"""Installs the simulated CUDA as soon as torch is imported, and never imports torch itself."""

import json
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        sys.path.append(os.path.normpath(os.path.join(__file__, "../../../..")))
        from support import simulated_cuda

        simulated_cuda.install(*json.loads(os.environ["SIMULATED_CUDA"]))


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch" and (spec := PathFinder.find_spec(name)):
            spec.loader = TorchLoader(name, spec.origin)
            return spec
        return None


if "SIMULATED_CUDA" in os.environ:
    sys.meta_path.insert(0, TorchFinder)
