"""Runs the .mir files here through mem-opt and FileCheck. `ctest -R lit` passes the parameters."""

import os
from pathlib import Path

import lit.formats

parameters = lit_config.params

config.name = "mem-opt"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mir"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = parameters["output"]
config.environment["PATH"] = os.pathsep.join([parameters["bin"], parameters["llvm_bin"], os.environ["PATH"]])
