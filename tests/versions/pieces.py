"""Uses every piece but TensorFlow's own. It is run where TensorFlow is not installed."""

import importlib.util
from pathlib import Path
from unittest import mock

import kerasx
from tests import test_docs
from tests.drop_in.scripts import assert_drop_in
from tests.support import X, Y, linear
from tests.versions.runs import SCRIPTS


def run_examples():
    own = (kerasx.checkpoints.load_tf_weights, kerasx.checkpoints.LoadReport)
    others = [(name, value) for name, value in test_docs.public_names() if value not in own]
    with mock.patch.object(test_docs, "public_names", return_value=others):
        test_docs.test_every_public_name_has_an_example_that_runs()


def read_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = kerasx.callbacks.TensorBoard("board", histogram_freq=1, write_images=True)
    linear().fit(X, Y, epochs=2, callbacks=[board], verbose=0)
    events = EventAccumulator("board/train").Reload()
    assert [each.step for each in events.Tensors("epoch_loss")] == [0, 1]
    assert {tag.rpartition("/")[2] for tag in events.Tags()["tensors"]} >= {"histogram", "image"}


if __name__ == "__main__":
    assert importlib.util.find_spec("tensorflow") is None
    run_examples()
    read_tensorboard()
    assert_drop_in(SCRIPTS["shuffled"], 8)
    Path("done").touch()
