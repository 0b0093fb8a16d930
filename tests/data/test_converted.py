import weakref

from scipy import sparse

from deltatopic_scvi.data._converted import as_csr


def test_a_csc_layer_is_converted_once_until_it_is_edited_or_dropped():
    layer = sparse.random(50, 40, 0.2, "csc", random_state=0)
    assert as_csr(layer) is as_csr(layer)
    layer.data[[3, 4]] = layer.data[[4, 3]]
    assert not (as_csr(layer) != layer).nnz
    copy = weakref.ref(as_csr(layer))
    del layer
    assert copy() is None
