import subprocess
import sys

import rcnn


def test_version_option_prints_the_package_version():
    output = subprocess.check_output([sys.executable, "-m", "rcnn", "--version"], text=True)
    assert output == f"rcnn {rcnn.__version__}\n"
