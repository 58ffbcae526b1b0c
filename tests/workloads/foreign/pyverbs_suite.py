"""Runs rdma-core's own tests, as Debian ships them, and prints a verdict for each.

The arguments go to the suite. It is unpacked in the working directory, without the tests of particular cards.
"""

import gzip
import pathlib
import sys
import unittest

folder = pathlib.Path("tests").absolute()
folder.mkdir(exist_ok=True)
for file in pathlib.Path("/usr/share/doc/rdma-core/tests").glob("*.py*"):
    if not file.name.startswith(("test_mlx5", "test_efa", "test_cuda")):
        text = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        (folder / file.name.removesuffix(".gz")).write_bytes(text)
sys.path[:0] = [str(folder.parent), str(folder)]

import args_parser
import tests

args_parser.parser.parse_args()
for module in unittest.defaultTestLoader.loadTestsFromModule(tests):
    for test in module:
        result = unittest.TestResult()
        test.run(result)
        verdict = "skipped" if result.skipped else "ok" if result.wasSuccessful() else "failed"
        print("verdict:", test.id(), verdict, flush=True)
