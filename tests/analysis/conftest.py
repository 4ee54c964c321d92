import numpy as np
import pandas as pd
import pytest

import ridgeline as rl


@pytest.fixture(scope="session")
def polynomial():
    """A model of a + 2b − c and of a·b, with an idle input d, that is exact to about 1e-3."""
    x = pd.DataFrame(np.random.default_rng(0).uniform(-5, 5, (80, 4)), columns=list("abcd"))
    y = pd.DataFrame({"sum": x["a"] + 2 * x["b"] - x["c"], "product": x["a"] * x["b"]})
    return rl.SubspaceGP().fit(x, y)
