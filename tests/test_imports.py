import multiprocessing
import pkgutil

import pytest

import flatshot


@pytest.mark.skipif("forkserver" not in multiprocessing.get_all_start_methods(), reason="it would take minutes")
def test_each_public_name_can_be_the_first_that_is_imported():
    # Each name gets a new process, forked from one that has the slow libraries and none of flatshot.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "scipy.sparse", "sklearn.base", "pooch"])
    failed = []
    for name in flatshot.__all__:
        process = context.Process(target=pkgutil.resolve_name, args=[f"flatshot:{name}"])
        process.start()
        process.join()
        failed += [name] if process.exitcode else []
    assert not failed
