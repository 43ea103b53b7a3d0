import numpy as np
import pytest

from kerasx.data import ClassBalanced, sample_classes
from tests.data.recorder import ROWS, recorder
from tests.support import At, Crash, outcome, train


def test_each_batch_has_p_classes_of_k_rows_that_take_turns():
    rng = np.random.default_rng(0)
    for seed in range(30):
        sizes = rng.integers(1, 9, rng.integers(1, 8))
        labels = rng.permutation(np.repeat(np.arange(len(sizes)) * 10, sizes))
        p, k = int(rng.integers(1, len(sizes) + 1)), int(rng.integers(1, 5))
        arguments = {"classes_per_batch": p, "samples_per_class": k, "steps": 40, "seed": seed}
        batches = list(ClassBalanced(np.arange(len(labels)), labels, **arguments))
        assert len(batches) == 40
        for rows, served in batches:
            np.testing.assert_array_equal(served, labels[rows])
            assert np.unique(served, return_counts=True)[1].tolist() == [k] * p
            for label in set(served):
                assert len(set(rows[served == label])) == min(k, sizes[label // 10])
        uses = np.bincount(np.concatenate([rows for rows, _ in batches]), minlength=len(labels))
        assert all(np.ptp(uses[labels == label]) <= 1 for label in set(labels))


def test_text_labels_and_the_default_length():
    data = ClassBalanced(ROWS, list("cab") * 6, classes_per_batch=2, samples_per_class=2)
    assert len(data) == 5
    for x, labels in data:
        assert labels.tolist() == [[2, 0, 1][int(row) % 3] for row in x[:, 0]]


def test_it_resumes_within_an_epoch():
    def fit(filepath, seed, *crash):
        model = recorder(seed=seed)
        data = ClassBalanced(ROWS, ROWS % 5, classes_per_batch=2, samples_per_class=2)
        train(model, filepath, data=data, after=crash, saving={"save_freq": 1}, class_weight={1: 3})
        return outcome(model)

    with pytest.raises(Crash):
        fit("run", 0, At(batch=7))
    assert fit("run", 1) == fit("whole", 0)


def test_sample_classes():
    labels = np.array(list("aaaaaaaabcdbcd"))
    draws = [sample_classes(labels, 2, seed=(7, number)) for number in range(200)]
    for rows in draws:
        assert len(set(labels[rows])) == 2
        assert rows.tolist() == [i for i, label in enumerate(labels) if label in labels[rows]]
    assert 80 < sum(0 in rows for rows in draws) < 120, "a large class is no likelier"
    np.testing.assert_array_equal(sample_classes(labels, 2, seed=(7, 0)), draws[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sample_classes([0, 1], 3, seed=0), "the 2 classes.*num_classes=3"),
        (lambda: sample_classes([0, 1], 1, seed=None), "seed=None"),
        (lambda: sample_classes([0, np.nan], 1, seed=0), "row 1"),
        (
            lambda: ClassBalanced(ROWS, [0, 1], classes_per_batch=1, samples_per_class=1),
            "labels: 2",
        ),
        (lambda: ClassBalanced(ROWS, ROWS, classes_per_batch=1, samples_per_class=0), "class=0"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_wide_labels_stay_distinct_and_batches_can_stay_the_same():
    for labels in (np.arange(18) % 3 * 2**32, np.arange(18) % 3 + 2.0**24):
        data = ClassBalanced(ROWS, labels, classes_per_batch=3, samples_per_class=2, shuffle=False)
        assert set(data[0][1]) == {0, 1, 2}
        np.testing.assert_equal(list(data.read_pass(5, 0)), list(data))
