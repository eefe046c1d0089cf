import subprocess
import sys

from tests.support.servers.server import PATIENCE_SECONDS

PROGRAM = """
import signal, time
from headrace.cli.serve.signals import exiting_on_sigterm

class Unlucky:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

with exiting_on_sigterm():
    try:
        Unlucky()
        time.sleep(600)
    finally:
        time.sleep(1.5)
        print("cleaned up")
"""


def test_a_sigterm_that_falls_in_a_finaliser_still_ends_the_loading_and_lets_it_clean_up():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert (result.returncode, result.stdout) == (0, "cleaned up\n")
