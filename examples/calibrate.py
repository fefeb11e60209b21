"""Calibrate a time-stepping model to data through a server, with error bars. It needs matplotlib.

opserve serve --plugin examples/plugins/simulation.py
python examples/calibrate.py [URL]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

from opserve_client import Client

with Client(*sys.argv[1:]) as client:
    outbreak, misfit = client.op("outbreak"), client.op("outbreak_misfit")
    counted = np.random.default_rng(0).poisson(outbreak(np.log([0.35, 0.15, 5]))).astype(float)

    def value_and_gradient(rates):
        value, (gradient, _) = misfit.grad(rates, counted, wrt=["rates"])
        return value, gradient

    def hessian(rates):
        return misfit.hessian(rates, counted, wrt=["rates"])["rates"]["rates"]

    fit = minimize(value_and_gradient, np.log([0.5, 0.2, 1]), jac=True, hess=hessian, method="trust-exact")
    covariance = np.linalg.inv(hessian(fit.x))
    likely = outbreak.map(np.random.default_rng(1).multivariate_normal(fit.x, covariance, 1000))

values = np.exp(fit.x)
errors = values * np.sqrt(covariance.diagonal())
for name, value, error in zip(
    ("infection rate", "recovery rate", "first cases"), values, errors, strict=True
):
    print(f"{name}: {value:.3f} ± {error:.3f}")

figure, days = Figure(), np.arange(len(counted))
axes = figure.add_subplot(xlabel="day", ylabel="new cases")
axes.plot(days, counted, ".", label="counted")
axes.fill_between(days, *np.percentile(likely, [2.5, 97.5], axis=0), alpha=0.5, color="C1", label="fit, 95%")
axes.legend()
figure.savefig("fit.png")
print("wrote fit.png")
