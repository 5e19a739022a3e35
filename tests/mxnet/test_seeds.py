import mxnet as mx

import tevent


def test_mxnet_follows_the_seed():
    def draws(seed):
        with tevent.seeded(seed):
            return mx.nd.random.normal(shape=4).asnumpy().tolist()

    assert draws(2**32 - 1) == draws(2**32 - 1) != draws(0)
