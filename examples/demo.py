"""Kills the quickstart within its fifth epoch, and then runs the very same command again."""

import subprocess
import sys
import tempfile
from pathlib import Path


def main() -> None:
    with tempfile.TemporaryDirectory() as output:
        script = Path(__file__).with_name("quickstart.py")
        command = [sys.executable, "-u", str(script), "--output", output, "--epochs", "10"]
        print("=== First run", flush=True)
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout
            for line in process.stdout:
                sys.stdout.buffer.write(line)
                sys.stdout.flush()
                if line.startswith(b"Epoch 5/"):
                    process.kill()
                    break
        print("\n=== Killed with SIGKILL. The same command again:", flush=True)
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
