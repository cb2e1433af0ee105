"""How Shoal finds Torchcomms' headers and takes a name from it, on a mock of the package. Run with --rcclx."""

import importlib
import json
import os
import shutil
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from shoal import Error
from shoal._torchcomms import find_source

PACKAGE = "backends = {}\nregister_backend = backends.setdefault\n"


class Setup(unittest.TestCase):
    def setUp(self):
        root = Path(tempfile.mkdtemp()).resolve()
        self.addCleanup(shutil.rmtree, root)
        self.clone, self.site = root / "a clone", root / "lib/site"
        self.in_clone, self.installed = self.clone / "comms/torchcomms", self.site / "torchcomms"
        for folder in self.in_clone, self.installed:
            folder.mkdir(parents=True)
            (folder / "__init__.py").write_text(PACKAGE)
        (self.in_clone / "TorchCommBackend.hpp").touch()
        self.record = self.site / "torchcomms-0.3.7.dist-info"
        self.record.mkdir()
        (self.record / "METADATA").write_text("Name: torchcomms\nVersion: 0.3.7\n")
        for patch in mock.patch.object(sys, "path", [str(self.site), *sys.path]), mock.patch.dict(os.environ):
            patch.start()
            self.addCleanup(patch.stop)
        os.environ.pop("SHOAL_TORCHCOMMS_SOURCE", None)

    def test_an_editable_install_lies_in_its_clone(self):
        self.assertEqual(find_source(self.in_clone), self.clone)

    def test_pip_remembers_the_clone(self):
        (self.record / "direct_url.json").write_text(json.dumps({"url": self.clone.as_uri(), "dir_info": {}}))
        self.assertEqual(find_source(self.installed), self.clone)

    def test_a_wheel_needs_the_variable(self):
        with self.assertRaisesRegex(Error, "check out version 0.3.7, and name it in SHOAL_TORCHCOMMS_SOURCE"):
            find_source(self.installed)
        os.environ["SHOAL_TORCHCOMMS_SOURCE"] = str(self.site)
        with self.assertRaisesRegex(Error, "site is no clone"):
            find_source(self.installed)
        os.environ["SHOAL_TORCHCOMMS_SOURCE"] = str(self.clone)
        self.assertEqual(find_source(self.installed), self.clone)

    def test_another_revision_is_refused(self):
        os.environ["SHOAL_TORCHCOMMS_SOURCE"] = str(self.clone)
        (self.in_clone / "__init__.py").write_text(PACKAGE + "newer = True\n")
        with self.assertRaisesRegex(Error, "__init__.py differs"):
            find_source(self.installed)

    def test_the_import_takes_the_name_and_loads_nothing(self):
        self.assertEqual(list(importlib.import_module("torchcomms").backends), ["rcclx"])
        self.assertNotIn("torch", sys.modules)


unittest.main()
