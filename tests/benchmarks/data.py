"""The yardstick's data and scores."""

from functools import cache

import anndata

from tests.reference import load_shared, shared_path

yardstick = load_shared("yardstick")


@cache
def pancreas():
    return yardstick.split(anndata.read_h5ad(shared_path("data/pancreas.h5ad")))


def gains(part, frequencies, prefix=""):
    """`frequencies` gives a layer's test cells x genes predictions."""
    return {
        f"{prefix}{layer}": yardstick.held_out_gain(part, layer, frequencies(layer))
        for layer in yardstick.LAYERS
    }


def model_gains(part, model):
    def predictor(refine):
        return lambda layer: model.get_normalized_expression(part.test, layer=layer, refine=refine)

    return gains(part, predictor(True)) | gains(part, predictor(False), "encoder only, ")


def simulated(folder, **options):
    """`yardstick.simulate`, kept on disk."""
    path = folder / (
        "_".join(["simulated", *(f"{name}={value}" for name, value in options.items())]) + ".h5ad"
    )
    if not path.exists():
        yardstick.simulate(**options).write_h5ad(path)
    return anndata.read_h5ad(path)
