"""`kerasx show` on runs of 10 and of 10,000 epochs, beside the import of Keras that it spares."""

import functools
import subprocess
import sys
import tempfile

import keras
import numpy as np
from measure import in_turns, report, seconds

import kerasx


def python(*arguments: str) -> float:
    return seconds(
        lambda: subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
    )


def main() -> None:
    x = np.ones((1, 1), "float32")
    with tempfile.TemporaryDirectory() as folder:
        contenders = {"import keras": functools.partial(python, "-c", "import keras")}
        for epochs in (10, 10_000):
            model = keras.Sequential([keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            save = kerasx.callbacks.ModelCheckpoint(
                f"{folder}/{epochs}", every_n_epochs=epochs // 2
            )
            model.fit(x, x, epochs=epochs, callbacks=[save], verbose=0)
            show = functools.partial(python, "-m", "kerasx", "show", f"{folder}/{epochs}")
            contenders[f"{epochs} epochs"] = show
        results = in_turns(contenders, 5)
    for name in list(results)[1:]:
        report("kerasx show", results, name, "import keras")


if __name__ == "__main__":
    main()
