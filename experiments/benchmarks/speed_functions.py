"""Each public function as a call to time, with its peer's name and call where it has one."""

import copy

import numpy as np
import skrf
import torch
from botorch.acquisition import PosteriorMean
from botorch.optim import optimize_acqf
from decisions import _botorch_batch, _our_batch
from extensions import gekpls
from fit import fit_botorch
from functional import peer as components_and_botorch
from likelihood import contenders
from scipy import stats
from sklearn.linear_model import BayesianRidge
from speed_cases import curves, runs, scalar, spectra, write_sweep
from torch.distributions import Uniform
from vector_fitting import peer as skrf_fit

import ridgeline as rl

ALONE = "", None


def scalar_fits(large):
    x, y = runs(400, 40) if large else runs(60, 5)
    slopes, botorch = scalar(x)[1], ("BoTorch", lambda: fit_botorch(x, y, "cpu"))
    yield "`SubspaceGP.fit`", lambda: rl.SubspaceGP().fit(x, y), *botorch
    yield "`ARDGP.fit`", lambda: rl.ARDGP().fit(x, y), *botorch
    ridge = "scikit-learn", lambda: BayesianRidge().fit(x, y)
    yield "`LinearModel.fit`", lambda: rl.LinearModel().fit(x, y), *ridge
    smt = "SMT", lambda: gekpls(x, y, slopes, len(x) - 2)
    yield "`SubspaceGP.fit`, gradients", lambda: rl.SubspaceGP().fit(x, y, gradients=slopes), *smt
    yield "`ActiveSubspace.fit`", lambda: rl.ActiveSubspace().fit(x, y, gradients=slopes), *smt
    for kind in (rl.MaximumLikelihoodGP, rl.DeepKernelGP, *[rl.BayesianSubspaceGP] * (not large)):
        yield f"`{kind.__name__}.fit`", lambda kind=kind: kind().fit(x, y), *ALONE

    def folds():
        for fold in range(5):
            seen = np.arange(len(x)) % 5 != fold
            fit_botorch(x[seen], y[seen], "cpu").posterior(torch.tensor(x[~seen]))

    yield "`validate`", lambda: rl.validate(rl.SubspaceGP(), x, y), "BoTorch", folds
    found = contenders(len(x), "cpu")
    yield "`log_marginal_likelihood`", found["module"], "GPyTorch", found["gpytorch"]


def analyses(folder, large):
    x, y = runs(400, 40) if large else runs(60, 5)
    model, other = rl.SubspaceGP().fit(x, y), fit_botorch(x, y, "cpu")
    size, new = x.shape[1], runs(50_000 if large else 500, x.shape[1], 1)[0]
    bounds, scatter = np.tile([-1.0, 1.0], (size, 1)), Uniform(-torch.ones(size), 1)

    @torch.no_grad()
    def theirs(points, statistic="mean"):
        parts = torch.as_tensor(points).double().split(500)
        return torch.cat([getattr(other.posterior(part), statistic) for part in parts])

    yield "`predict`", lambda: model.predict(new), "BoTorch", lambda: theirs(new, "variance")
    yield "`estimate`", lambda: model.estimate(new), "BoTorch", lambda: theirs(new)
    yield "`latent`", lambda: model.latent(new[:500]), *ALONE
    yield "`sample`", lambda: model.sample(100)(new[:5000]), *ALONE
    yield "`to_botorch`", model.to_botorch, *ALONE
    yield "`save`", lambda: model.save(folder), *ALONE
    yield "`load`", lambda: rl.load(folder), *ALONE
    sampled = "BoTorch", lambda: theirs(scatter.sample((100_000,)))
    yield "`propagate`", lambda: rl.propagate(model, scatter), *sampled

    def sobol():
        marginals = [stats.uniform(-1, 2)] * size
        stats.sobol_indices(func=lambda x: theirs(x.T).numpy().T, n=4096, dists=marginals)

    yield "`sensitivity`", lambda: rl.sensitivity(model, scatter, 4096), "SciPy on BoTorch", sobol
    box = torch.tensor(bounds.T)
    best = "BoTorch", lambda: optimize_acqf(PosteriorMean(other, maximize=False), box, 1, 10, 512)
    yield "`optimize`", lambda: rl.optimize(model, bounds), *best
    batch = "BoTorch", lambda: _botorch_batch(x, y, 10)
    yield "A fit and `suggest`, to optimise", lambda: _our_batch(x, y, 10), *batch
    yield "`suggest`, to cut the error", lambda: rl.suggest(model, bounds, 10), *ALONE
    at = np.c_[np.full(len(x) // 10, 0.3), new[: len(x) // 10, 1:]]
    yield "`calibrate`", lambda: rl.calibrate(model, at[:, 1:], scalar(at)[0], {0: (-1, 1)}), *ALONE
    yield "`design`", lambda: rl.design(bounds, len(x)), *ALONE


def curves_and_spectra(folder, large):
    x, times = runs(150 if large else 30, 6)[0], np.linspace(0, 1, 401 if large else 51)
    y, s = curves(x, times), spectra(x, hz := 9e9 + 2e9 * times)
    for kind, values, index in ((rl.CurveSurrogate, y, times), (rl.ResonanceSurrogate, s, hz)):
        yield (
            f"`{kind.__name__}.fit`",
            lambda kind=kind, values=values, index=index: kind().fit(x, values, index),
            "Components and BoTorch",
            lambda values=values: components_and_botorch(x, values, x[:1], "cpu"),
        )
    for kind in (rl.FunctionalLinearModel, rl.SpatialTemporalGP):
        yield f"`{kind.__name__}.fit`", lambda kind=kind: kind().fit(x, y, times), *ALONE
    yield "`TwoStageSurrogate.fit`", lambda: rl.TwoStageSurrogate().fit(x, s, hz), *ALONE
    lorentz = 2 + 1 / ((10 + 0.2 * x[:, :1]) ** 2 - (hz / 1e9) ** 2 + 0.2j * hz / 1e9)
    physical = rl.QuasiPhysicalSurrogate(link="lorentz")
    yield "`QuasiPhysicalSurrogate.fit`", lambda: physical.fit(x, lorentz, hz), *ALONE
    model, scatter = rl.ResonanceSurrogate().fit(x, s, hz), Uniform(-torch.ones(6), 1)
    yield "`predict`, spectra", lambda: model.predict(x), *ALONE
    mask = rl.Specification([{"quantity": "S21_db", "start": 9.9e9, "stop": 10.1e9, "minimum": -2}])
    yield "`estimate_yield`", lambda: rl.estimate_yield(model, scatter, mask), *ALONE
    yield "`effective_permittivity`", lambda: rl.effective_permittivity(hz, s, 1.0), *ALONE
    write_sweep(folder / "sweep", x, hz)
    yield "`read_sweep`", lambda: rl.read_sweep(folder / "sweep"), *ALONE
    file = folder / "sweep" / "run0.s2p"
    reading = "scikit-rf", lambda: skrf.Network(file)
    yield "`read_touchstone`", lambda: rl.read_touchstone(file), *reading
    networks = [skrf.Network(f=hz, f_unit="hz", s=each) for each in s[: len(s) if large else 1]]
    fitting = "scikit-rf", lambda: [skrf_fit(each, 6) for each in networks]
    yield "`vector_fit`", lambda: rl.vector_fit(networks, order=6), *fitting
    fit, other = rl.vector_fit(networks[0], order=6), skrf_fit(networks[0], 6)
    passive = "scikit-rf", lambda: copy.deepcopy(other).passivity_enforce()
    yield "`enforce_passivity`", fit.enforce_passivity, *passive
    yield "`write_spice`", lambda: rl.write_spice(fit, folder / "fit.cir"), *ALONE


def simulators(large):
    for each in (rl.Quadratic(20, 2), rl.EllipticPDE(), rl.GranularChain(), rl.MetamaterialCell()):
        x = rl.design(each.distribution, 100 if large else 10)
        name = f"`simulate`, `{type(each).__name__}`"
        yield name, lambda each=each, x=x: rl.simulate(each, x, cache=False), *ALONE


def functions(folder, large):
    yield from scalar_fits(large)
    yield from analyses(folder, large)
    yield from curves_and_spectra(folder, large)
    yield from simulators(large)
