import pickle

import pandas as pd
import pytest
import torch

import phidro


def test_ball_answers_as_worst_case_does_and_survives_pickling():
    ball = pickle.loads(pickle.dumps(phidro.PhiBall([[0], [1], [2]], phidro.CressieRead(3), 0.2, weights=[2, 1, 1])))
    values = torch.tensor([3.0, 1.0, 2.0], dtype=torch.float64)
    assert ball.weights.tolist() == [0.5, 0.25, 0.25]
    assert (
        ball.worst_case(values, False).value == phidro.worst_case(values, "cressie_read:3", 0.2, [2, 1, 1], False).value
    )


def test_ball_is_immutable_and_keeps_its_own_copies():
    contexts, weights = torch.zeros(2, 1, dtype=torch.float64), torch.ones(2, dtype=torch.float64)
    ball = phidro.PhiBall(contexts, "kl", 0.1, weights)
    contexts += 1
    weights[0] = 9
    assert ball.contexts.tolist() == [[0], [0]]
    assert ball.weights.tolist() == [0.5, 0.5]
    with pytest.raises(AttributeError):
        ball.radius = 1


@pytest.mark.parametrize(
    ("contexts", "message"),
    [(torch.empty(0, 1), "no contexts"), (torch.zeros(3), "unsqueeze"), ([[float("nan")]], "finite")],
)
def test_bad_contexts_say_what_to_change(contexts, message):
    with pytest.raises(ValueError, match=message):
        phidro.PhiBall(contexts, "kl", 0.1)


def test_values_must_be_one_per_context():
    with pytest.raises(ValueError, match="there are 3 contexts"):
        phidro.PhiBall(torch.zeros(3, 1), "kl", 0.1).worst_case(torch.zeros(3, 2))


def test_pandas_and_plain_lists_are_taken_as_numbers():
    ball = phidro.PhiBall(pd.DataFrame({"c": [1, 2]}), "kl", 0, weights=pd.Series([3, 1], index=["a", "b"]))
    assert ball.worst_case([0, 4]).value == 1
