import pickle

import pytest

from tests.runs import every_step, record_steps
from tevent.trials import S3Trial

pytestmark = pytest.mark.slow


def test_a_bucket_and_a_prefix_open_a_run(url):
    record_steps(every_step(url), 4).close()
    bucket, prefix = url.removeprefix("s3://").split("/", 1)
    for trial in (
        S3Trial("run", bucket, prefix, (1, 3), False),
        S3Trial("run", bucket, prefix, range_steps=(1, 3)),
        S3Trial("run", bucket, prefix_name=f"{prefix}/", range_steps=(1, 3)),
        S3Trial(name="run", bucket_name=bucket, prefix_name=prefix, range_steps=(1, 3)),
        S3Trial("run", f" {url}\n", (1, 3)),
    ):
        assert pickle.loads(pickle.dumps(trial)).steps() == [1, 2]
        assert (trial.bucket_name, trial.prefix_name) == (bucket, f"{prefix}/")
