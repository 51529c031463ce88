"""Running `ckpt` as people and scripts do."""

import json
import os
import subprocess
import sys

NEED_TORCH = ("convert", "average", "diff", "doctor")


def ckpt(*arguments, code=0):
    command = [sys.executable, "-X", "importtime", "-m", "ckptd_cli", *map(str, arguments)]
    wide = {**os.environ, "COLUMNS": "200"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, env=wide)
    assert result.returncode == code, result.stdout + result.stderr[-2000:]
    assert " torch\n" not in result.stderr or arguments[0] in NEED_TORCH
    assert "Traceback" not in result.stderr
    said = "".join(line for line in result.stderr.splitlines(True) if "import time:" not in line)
    return json.loads(result.stdout) if "--json" in arguments else result.stdout + said
