import itertools

import numpy as np

from trainer.parallel import pipeline
from trainer.parallel.layout import Layout


def test_every_microbatch_meets_every_layer_in_order():
    for stages, rounds, groups, run in itertools.product((2, 3, 4), (1, 2, 3), (1, 3), (1, 2)):
        count, layers = stages * groups + (rounds == 1), np.arange(stages * rounds * run)
        layout = Layout(count, 1, stage=stages, rounds=rounds)
        running = pipeline.running_order(layers, layout)
        assert list(pipeline.stored_order(running, layout)) == list(layers)

        microbatch, round_ = pipeline.schedule(stages, rounds, count)
        visits = {number: [] for number in range(count)}
        for tick, stage in np.ndindex(microbatch.shape):
            if 0 <= tick - stage < count * rounds:
                held = running.reshape(stages, rounds, run)[stage, round_[tick, stage]]
                visits[microbatch[tick, stage]].append((tick, held))
        for path in visits.values():
            ticks, held = zip(*path, strict=True)
            assert list(np.concatenate(held)) == list(layers)
            assert set(np.diff(ticks)) == {1}
        assert np.isclose(layout.bubble, 1 - count * rounds / len(microbatch))
