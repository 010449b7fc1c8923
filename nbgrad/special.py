"""Special functions, under the names that SciPy has for them."""

# ruff: noqa: F401 - every import here is a public name

from nbgrad.ops.elementwise import round
from nbgrad.ops.softmax import log_softmax, softmax
from nbgrad.ops.special import logit, polygamma
from nbgrad.ops.special import mvlgamma as multigammaln
from nbgrad.ops.statistics import logsumexp
from nbgrad.primitives.special import (
    digamma,
    entr,
    erfc,
    erfcx,
    erfinv,
    log_ndtr,
    ndtr,
    ndtri,
    xlog1py,
    xlogy,
)
from nbgrad.primitives.special import lgamma as gammaln
from nbgrad.primitives.transcendental import erf, exp2, expm1, log1p, sinc
from nbgrad.primitives.transcendental import sigmoid as expit

psi = digamma
