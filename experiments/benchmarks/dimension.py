"""How often each method finds the quadratic's true dimension: 200 runs, noise variance 0.01."""

import argparse

import numpy as np

import ridgeline as rl

METHODS = {
    "SubspaceGP": rl.SubspaceGP(),
    "cayley": rl.MaximumLikelihoodGP(),
    "adam": rl.MaximumLikelihoodGP(optimizer="adam"),
    "ActiveSubspace": rl.ActiveSubspace(),
}


def found(model, dim, seed):
    random = np.random.default_rng([seed, dim])
    x = random.normal(size=(200, 10))
    y, gradients = rl.Quadratic(10, dim, seed).value_and_gradient(x)
    y, gradients = (each + 0.1 * random.normal(size=each.shape) for each in (y, gradients))
    return model.fit(x, y, gradients=gradients if model.uses_gradients else None).active_dim


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    for name in options.methods:
        dims = [[found(METHODS[name], d, seed) for seed in range(options.seeds)] for d in (1, 2, 3)]
        right = np.equal(dims, [[1], [2], [3]])
        print(f"{name}: {right.sum()} of {right.size}", dims, flush=True)


if __name__ == "__main__":
    main()
