"""Special functions of real numbers, under SciPy's names. SciPy finds them here by name."""

from xpgrad.core.public import publish
from xpgrad.xp.special._elementwise import (
    beta as beta,
    betainc as betainc,
    betaincc as betaincc,
    betaincinv as betaincinv,
    betaln as betaln,
    binom as binom,
    chdtr as chdtr,
    chdtrc as chdtrc,
    chdtri as chdtri,
    digamma as digamma,
    entr as entr,
    erf as erf,
    erfc as erfc,
    erfcinv as erfcinv,
    erfcx as erfcx,
    erfinv as erfinv,
    expit as expit,
    fdtr as fdtr,
    fdtrc as fdtrc,
    gamma as gamma,
    gammainc as gammainc,
    gammaincc as gammaincc,
    gammainccinv as gammainccinv,
    gammaincinv as gammaincinv,
    gammaln as gammaln,
    gammasgn as gammasgn,
    i0 as i0,
    i0e as i0e,
    i1 as i1,
    i1e as i1e,
    kl_div as kl_div,
    log_expit as log_expit,
    log_ndtr as log_ndtr,
    logit as logit,
    multigammaln as multigammaln,
    ndtr as ndtr,
    ndtri as ndtri,
    polygamma as polygamma,
    rel_entr as rel_entr,
    rgamma as rgamma,
    stdtr as stdtr,
    stdtrit as stdtrit,
    xlog1py as xlog1py,
    xlogy as xlogy,
)
from xpgrad.xp.special._softmax import (
    log_softmax as log_softmax,
    logsumexp as logsumexp,
    softmax as softmax,
)

psi = digamma


publish(globals())
