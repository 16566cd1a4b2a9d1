"""The laws that `tests/laws` checks on Keras's other backends, and under a strategy."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "laws"))

import test_shipping_keras as laws

test_early_stopping = laws.test_early_stopping_restores_the_weights_that_scored_best
test_single_batches = laws.test_single_batches_adopt_and_given_weights


def test_fit_scores_saves_and_resumes(tmp_path):
    check = laws.test_fit_scores_and_saves_the_same_weights_and_resumes_exactly
    check(*laws.HOSTED["Schedule-Free"], tmp_path)


def test_mirrored_replicas_ship_the_weights_to_evaluate(strategy):
    opt = laws.xo.EMA(laws.FREE, decay=0.75)
    with strategy.scope():
        model = laws.compiled(laws.ours.wrap(opt))
    laws.fit(model, 2)
    for replica in strategy.experimental_local_results(model.trainable_variables[0].value):
        laws.assert_close(replica.numpy(), laws.by_hand(opt, 6)[1][6])
