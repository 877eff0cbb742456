"""Pausing the cycle collector leaves it as it was."""

import gc
import os

import pytest

from xpgrad.core.collector import uncollected


def test_it_is_off_inside_and_on_again_after_an_error():
    assert not uncollected(uncollected, gc.isenabled)
    with pytest.raises(ZeroDivisionError):
        uncollected(divmod, 1, 0)
    assert gc.isenabled()


def test_it_stays_off_if_the_user_turned_it_off():
    gc.disable()
    try:
        uncollected(int)
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_is_on_in_a_process_that_is_forked_meanwhile():
    def fork():
        return os.fork() or os._exit(gc.isenabled())

    assert os.waitstatus_to_exitcode(os.waitpid(uncollected(fork), 0)[1]) == 1
