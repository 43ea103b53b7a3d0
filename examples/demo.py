"""Runs the quickstart on stock Keras; then with its one import, killed and started again."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).with_name("quickstart.py")
OURS = "from kerasx.callbacks import ModelCheckpoint"
STOCK = "from keras.callbacks import ModelCheckpoint"
# On a GPU, even two uninterrupted runs may differ.
ENVIRONMENT = {**os.environ, "CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}


def run(script: Path, output: Path, kill_at: str | None = None) -> str:
    """Shows what the script prints, and returns its last line."""
    command = [sys.executable, "-u", str(script), "--output", str(output), "--epochs", "10"]
    line = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT) as process:
        assert process.stdout
        for line in process.stdout:
            print(line, end="", flush=True)
            if kill_at and line.startswith(kill_at):
                process.kill()
                return line
    if process.returncode:
        sys.exit(f"{script.name} has failed with status {process.returncode}.")
    return line.strip()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stock_script = folder / "stock.py"
        stock_script.write_text(SCRIPT.read_text("utf-8").replace(OURS, STOCK), "utf-8")
        print(f"=== Stock Keras, never stopped: {STOCK}", flush=True)
        expected = run(stock_script, folder / "stock")
        print(f"\n=== The same script with one line changed: {OURS}", flush=True)
        run(SCRIPT, folder / "run", kill_at="Epoch 5/")
        print("\n=== Killed with SIGKILL. The same command again:", flush=True)
        found = run(SCRIPT, folder / "run")
    print(f"\nStock Keras, never stopped:   {expected}\nkerasx, killed and run again: {found}")
    if found != expected:
        sys.exit("The weights differ.")
    print("The same bits.")


if __name__ == "__main__":
    main()
