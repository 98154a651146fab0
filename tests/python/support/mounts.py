import subprocess

import pytest


def with_mounts(script):
    """Returns words that run a command in a mount namespace of its own, after a shell script."""
    unshare = ["unshare", "--map-current-user", "--keep-caps", "--mount"]
    if subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", "/tmp"]).returncode != 0:
        pytest.skip("needs a mount namespace")
    return [*unshare, "sh", "-c", f'{script} && exec "$@"', "sh"]
