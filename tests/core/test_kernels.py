import json
import os
import subprocess
import sys


def test_the_vector_and_portable_paths_are_right_and_agree(pytestconfig):
    def probe(portable):
        environment = os.environ | {"RADIXLIB_PORTABLE": portable}
        command = [sys.executable, "-m", "tests.support.kernel_probe"]
        return json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment))

    default, portable = probe("0"), probe("1")
    assert portable["path"] == "portable"
    assert default["choices"] == portable["choices"]
