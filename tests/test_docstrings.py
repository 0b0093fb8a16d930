"""Every public call documents its parameters, its result, and the keys that it writes."""

import inspect
import re

import pytest
from scvi.model.base import BaseModelClass

import deltatopic_scvi as dt
from tests import small

MODELS = (dt.BALSAM, dt.DeltaTopic, dt.NoisyTopic)
SLOTS = ("obs", "var", "obsm", "varm", "obsp", "layers", "uns")


def is_ours(member):
    return (getattr(member, "__module__", None) or "").startswith(dt.__name__)


def public_calls():
    """Each once, by its name for users. A constructor is documented by its class."""
    calls = {model: model.__name__ for model in MODELS}
    for name in ("io", "tl", "pl", "datasets"):
        module = getattr(dt, name)
        calls |= {getattr(module, member): f"{name}.{member}" for member in module.__all__}
    for cls in [call for call in calls if inspect.isclass(call) and is_ours(call)]:
        for name, member in inspect.getmembers(cls, inspect.isroutine):
            if not name.startswith("_"):
                calls.setdefault(getattr(member, "__func__", member), f"{cls.__name__}.{name}")
        if not issubclass(cls, BaseModelClass):
            del calls[cls]  # a result, which users don't construct
    return {name: call for call, name in calls.items() if is_ours(call)}


def sections(call):
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(call) or "", flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def faults(call):
    assert inspect.getdoc(call), call
    if inspect.getdoc(call).startswith("Doesn't apply."):
        return []
    signature, found = inspect.signature(call), sections(call)
    entries = re.findall(r"^(\S.*)\n +\S", found.get("Parameters", ""), flags=re.MULTILINE)
    documented = {name.strip(" *") for entry in entries for name in entry.split(",")}
    parameters = set(signature.parameters) - {"self", "cls"}
    has_result = not inspect.isclass(call) and signature.return_annotation not in (None, "None")
    return [
        *(f"`{name}` isn't documented" for name in sorted(parameters - documented)),
        *(f"`{name}` isn't a parameter" for name in sorted(documented - parameters)),
        *(["Returns is missing"] if has_result and not found.get("Returns", "").strip() else []),
    ]


def test_parameters_and_results_are_documented():
    calls = public_calls()
    assert {"BALSAM", "BALSAM.train", "DeltaTopic.get_velocity", "tl.gsea", "pl.structure"} <= set(calls)
    assert not {name: found for name, call in calls.items() if (found := faults(call))}


def test_the_check_notices_what_is_missing():
    def call(first, second) -> int:
        """Do something.

        Parameters
        ----------
        first, third
            Described.
        second
        """

    assert faults(call) == ["`second` isn't documented", "`third` isn't a parameter", "Returns is missing"]


def keys(adata):
    return {(slot, key) for slot in SLOTS for key in getattr(adata, slot) if key is not None}


def assert_keys_are_named(call, adata, *arguments, except_for=()):
    before = keys(adata)
    call(adata, *arguments)
    written = {(slot, key) for slot, key in keys(adata) - before if key not in except_for}
    # A key may be given as a pattern, such as `varm["loadings_<component>"]`.
    named = [
        (slot, re.sub("<.+?>", ".+", key))
        for slot, key in re.findall(r'(\w+)\["(.+?)"\]', inspect.getdoc(call))
    ]
    assert written
    assert not [
        (slot, key) for slot, key in written if not any(s == slot and re.fullmatch(k, key) for s, k in named)
    ]


@pytest.mark.parametrize("model_class", [dt.BALSAM, dt.NoisyTopic])
def test_annotate_names_its_keys(model_class, counts):
    model = small.fit(counts, model_class, max_epochs=1)
    assert_keys_are_named(model.annotate, counts, except_for=model.topics)


def test_the_other_calls_that_write_name_their_keys(trained, counts):
    assert_keys_are_named(trained.annotate, counts, except_for=trained.topics)
    assert_keys_are_named(trained.annotate_velocity, counts)
    assert_keys_are_named(dt.tl.vector_field, counts)
    source = counts.copy()
    del counts.layers["spliced"], counts.layers["unspliced"]
    assert_keys_are_named(dt.io.attach_layers, counts, source)
