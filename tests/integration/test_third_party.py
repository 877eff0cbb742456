"""SciPy, scikit-learn and array-api-extra are differentiated as they are."""

import numpy as np
import pytest
import sklearn
from array_api_compat import array_namespace, device as device_of
from helpers import assert_close, on, random
from scipy import fft, integrate, linalg, ndimage, signal, special, stats
from scipy.spatial.transform import RigidTransform, Rotation
from sklearn import decomposition, linear_model, metrics, naive_bayes, pipeline, preprocessing
from sklearn.metrics import pairwise
from sklearn.utils import extmath

import xpgrad as xg

xpx = pytest.importorskip("array_api_extra")


@pytest.fixture(autouse=True)
def _dispatching():
    with sklearn.config_context(array_api_dispatch=True):
        yield


def other(x):
    """More numbers between zero and one, which depend on `x`."""
    return array_namespace(x).cos(5 * x) ** 2 * 0.8 + 0.1


def constant(x, value):
    return array_namespace(x).asarray(value, dtype=x.dtype, device=device_of(x))


def scaled_pca(x):
    steps = preprocessing.StandardScaler(), decomposition.PCA(2, whiten=True, svd_solver="full")
    return pipeline.make_pipeline(*steps).fit_transform(x)


def low_rank(x):
    """The range finder factorises matrices with dependent columns, which it then ignores."""
    return extmath.randomized_svd(x, 2, power_iteration_normalizer="QR", random_state=0)[1]


def bayes(x):
    labels = array_namespace(x).arange(8, device=device_of(x)) % 2
    return naive_bayes.GaussianNB().fit(x, labels).predict_log_proba(x)


def turn(x):
    return Rotation.from_rotvec(x)


#: Each gets an 8 by 3 matrix of numbers between zero and one.
CALLS = {
    "special.log_softmax": lambda x: special.log_softmax(x, axis=0),
    "special.logsumexp, weighted": lambda x: special.logsumexp(x, axis=0, b=other(x)),
    "special.log_ndtr": lambda x: special.log_ndtr(-9 * x),
    "special.logit": special.logit,
    "special.betaln": lambda x: special.betaln(x, other(x)),
    "special.chdtri": lambda x: special.chdtri(constant(x, 4.0), x),
    "special.kl_div": lambda x: special.kl_div(x, other(x)),
    "special.multigammaln": lambda x: special.multigammaln(x + 2, 3),
    "stats.hmean": stats.hmean,
    "stats.kurtosis": stats.kurtosis,
    "stats.moment": lambda x: stats.moment(x, order=3),
    "stats.ttest_ind, Welch": lambda x: stats.ttest_ind(x, other(x), equal_var=False).pvalue,
    "stats.sem": stats.sem,
    "stats.circmean": stats.circmean,
    "stats.gzscore": stats.gzscore,
    "stats.trim_mean": lambda x: stats.trim_mean(x, 0.2),
    "stats.describe": lambda x: stats.describe(x).variance,
    "stats.entropy, relative": lambda x: stats.entropy(x, other(x)),
    "stats.differential_entropy": lambda x: stats.differential_entropy(x, window_length=2),
    "stats.boxcox_llf": lambda x: stats.boxcox_llf(0.3, x),
    "stats.directional_stats": lambda x: stats.directional_stats(x).mean_direction,
    "stats.ttest_1samp": lambda x: stats.ttest_1samp(x, 0.4).pvalue,
    "stats.ttest_1samp, interval": lambda x: stats.ttest_1samp(x, 0.4).confidence_interval().low,
    "stats.pearsonr": lambda x: stats.pearsonr(x, other(x)).pvalue,
    "stats.f_oneway": lambda x: stats.f_oneway(x, other(x)).pvalue,
    "stats.bartlett": lambda x: stats.bartlett(x, other(x)).pvalue,
    "stats.jarque_bera": lambda x: stats.jarque_bera(x, axis=0).pvalue,
    "stats.combine_pvalues": lambda x: stats.combine_pvalues(x, method="stouffer").pvalue,
    "fft.fft2": fft.fft2,
    "fft.hfft": lambda x: fft.hfft(x, axis=0),
    "fft.rfft, padded": lambda x: fft.rfft(x, n=11, axis=0, norm="ortho"),
    "signal.hilbert": lambda x: signal.hilbert(x, axis=0),
    "signal.fftconvolve": lambda x: signal.fftconvolve(x, x[:3, :2], mode="same"),
    "signal.freqz": lambda x: signal.freqz(x[:, 0], worN=16)[1],
    "integrate.trapezoid": lambda x: integrate.trapezoid(x, x=other(x), axis=0),
    "integrate.cumulative_trapezoid": lambda x: integrate.cumulative_trapezoid(x, axis=0),
    "linalg.block_diag": lambda x: linalg.block_diag(x, x[:2, :]),
    "Rotation.from_euler": lambda x: Rotation.from_euler("zyx", x).as_quat(),
    "Rotation.from_matrix": lambda x: Rotation.from_matrix(turn(x).as_matrix()).as_rotvec(),
    "Rotation.mul": lambda x: (turn(x) * turn(other(x)).inv()).magnitude(),
    "Rotation.mean": lambda x: turn(x).mean().as_matrix(),
    "Rotation.mean of two": lambda x: turn(x[:2, :]).mean().as_matrix(),
    "RigidTransform.inv": lambda x: RigidTransform.from_components(x, turn(x)).inv().as_matrix(),
    "sklearn rbf_kernel": lambda x: pairwise.rbf_kernel(x, other(x)),
    "sklearn cosine_distances": lambda x: pairwise.cosine_distances(x, other(x)),
    "sklearn additive_chi2_kernel": lambda x: pairwise.additive_chi2_kernel(x, other(x)),
    "sklearn r2_score": lambda x: metrics.r2_score(other(x), x, multioutput="raw_values"),
    "sklearn MaxAbsScaler": lambda x: preprocessing.MaxAbsScaler().fit_transform(x),
    "sklearn KernelCenterer": lambda x: preprocessing.KernelCenterer().fit_transform(x @ x.T),
    "sklearn PolynomialFeatures": lambda x: preprocessing.PolynomialFeatures().fit_transform(x),
    "sklearn PCA.score_samples": lambda x: decomposition.PCA(2).fit(x).score_samples(other(x)),
    "sklearn randomized_svd": low_rank,
    "sklearn Pipeline": scaled_pca,
    "sklearn GaussianNB": bayes,
    "sklearn Ridge": lambda x: linear_model.Ridge(solver="svd").fit(x, other(x)).coef_,
    "xpx.kron": lambda x: xpx.kron(x[:2, :], x[2:4, :]),
    "xpx.sinc": xpx.sinc,
    "xpx.nan_to_num": lambda x: xpx.nan_to_num(array_namespace(x).where(x < 0.5, np.nan, x)),
    "xpx.apply_where": lambda x: xpx.apply_where(x > 0.5, x, special.logit, lambda x: x**3),
    "xpx.at, mask": lambda x: xpx.at(x * 1)[x > 0.5].set(0.0),
    "xpx.at.add": lambda x: xpx.at(x * 1)[1:4, :].add(x[4:7, :] ** 2),
}
X = np.random.default_rng(0).uniform(0.1, 0.9, (8, 3))


@pytest.mark.parametrize("name", CALLS)
def test_values_and_derivatives(name, device):
    f, step = CALLS[name], 1e-6
    value, tangent = f(X.copy()), random(*X.shape)
    slope = (f(X + step * tangent) - f(X - step * tangent)) / (2 * step)
    assert np.abs(slope).max() > 1e-3

    y, pushed = xg.jvp(f, (on(device, X),), (on(device, tangent),))
    assert_close(y, value, 1e-9)
    assert_close(pushed, slope, 1e-6)

    cotangent = random(*np.shape(value), seed=1) * (1 + 2j if np.iscomplexobj(value) else 1)
    (pulled,) = xg.vjp(f, on(device, X))[1](on(device, cotangent))
    assert_close(np.vdot(xg.to_numpy(pulled), tangent), np.vdot(cotangent, slope).real, 1e-6)


LEAVING = {
    "special.j0": special.j0,
    "special.airy": special.airy,
    "linalg.expm": lambda x: linalg.expm(x[:3, :]),
    "fft.dct": fft.dct,
    "ndimage.gaussian_filter": lambda x: ndimage.gaussian_filter(x, 1.0),
    "stats.norm.cdf": stats.norm.cdf,
    "sklearn score as a float": lambda x: metrics.mean_squared_error(other(x), x),
    "sklearn Lasso": lambda x: linear_model.Lasso().fit(x, x[:, 0]).coef_,
}


@pytest.mark.parametrize("name", LEAVING)
def test_leaving_the_namespace_raises(name):
    with pytest.raises(xg.TraceError, match="stop_gradient"):
        xg.vjp(LEAVING[name], X)
    with pytest.raises(xg.TraceError, match="stop_gradient"):
        xg.jvp(LEAVING[name], (X,), (X,))


def test_without_dispatch_scikit_learn_raises_and_the_error_says_why():
    with (
        sklearn.config_context(array_api_dispatch=False),
        pytest.raises(xg.TraceError, match="array_api_dispatch"),
    ):
        xg.vjp(pairwise.rbf_kernel, X)
