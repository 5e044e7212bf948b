"""A network namespace with loopback alone. Ray runs only there, as its defaults contact outside hosts."""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

# With a process namespace too, whatever Ray leaves running ends with the command.
_ENTER = [
    *("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && { "$@" & wait $!; }', "sh"),
]


@cache
def can_isolate():
    return (
        bool(shutil.which("unshare"))
        and not subprocess.run([*_ENTER, "true"], capture_output=True).returncode
    )


def run_isolated(*arguments, **options):
    """Run Python there, from the root of the checkout. Servers that it needs must start there too."""
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:
        Path(home, "ray").mkdir()
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # it then takes the loopback address
        command = [*_ENTER, sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=env, cwd=Path(__file__).parents[2], text=True, **options)


def assert_isolated():
    import psutil

    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
