import re
import subprocess
import sys

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest

import deltatopic_scvi as dt
from deltatopic_scvi import report
from deltatopic_scvi.cli import main
from deltatopic_scvi.train import TopicTrainingPlan
from tests.ecosystem.models import simulated
from tests.io import layouts

TINY = ["--n-topics", "2", "--max-epochs", "2"]
RESULTS = {"model/model.pt", "annotated.h5ad", "genes.xlsx", "structure.png", "report.html"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulated().write_h5ad("data.h5ad")


def fit(*arguments):
    return main(["fit", "--out", "out", *TINY, *map(str, arguments)])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "deltatopic_scvi.cli", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--attach-to" in result.stdout
    assert not re.search("numpy|torch", result.stderr)


def test_demo_recovers_the_truth_in_a_new_folder(tmp_path, capsys):
    (tmp_path / "deltatopic-demo").mkdir()
    assert main(["demo"]) == 0
    scores = [float(score) for score in re.findall(r"^  (\d\.\d+) ", capsys.readouterr().out, re.MULTILINE)]
    assert len(scores) == 6
    assert scores[0] > 0.95
    assert min(scores) > 0.75
    assert set(contents(tmp_path / "deltatopic-demo-2")) == RESULTS | {"genes_rho.csv", "genes_delta.csv"}


def test_files_agree_with_the_saved_model(tmp_path):
    (tmp_path / "sets.gmt").write_text("first\t\t" + "\t".join(f"gene_{gene}" for gene in range(20)))
    assert fit("data.h5ad", "--fdr", "0.2", "--batch-key", "batch", "--gene-sets", "sets.gmt") == 0
    adata = anndata.read_h5ad("out/annotated.h5ad")
    model = dt.DeltaTopic.load("out/model", adata)
    assert model.module.n_batches == 2
    np.testing.assert_allclose(adata.obsm["X_topics"], model.get_latent_representation(), atol=1e-6)
    for component in ("rho", "delta"):
        written, expected = pd.read_csv(f"out/genes_{component}.csv"), model.get_gene_table(component, 0.2)
        pd.testing.assert_frame_equal(written, expected, check_dtype=False, rtol=1e-4)
    assert len(pd.read_csv("out/enrichment.csv")) == 2 * 2


@pytest.mark.parametrize(
    ("layers", "arguments", "model_cls", "layer"),
    [
        ((), (), "BALSAM", None),
        (("counts",), (), "BALSAM", "counts"),
        (("spliced", "unspliced"), ("--layer", "unspliced"), "BALSAM", "unspliced"),
        (("counts",), ("--model", "NoisyTopic", "--layer", "X"), "NoisyTopic", None),
    ],
)
def test_choice_of_model(layers, arguments, model_cls, layer, tmp_path):
    assert fit(layouts.h5ad(tmp_path, layouts.random_counts(30, 12), names=layers), *arguments) == 0
    assert getattr(dt, model_cls).load("out/model").get_setup_arg("layer") == layer
    assert set(contents(tmp_path / "out")) == RESULTS | {"genes_beta.csv"}


def test_named_samples_of_two_tools(tmp_path):
    one, two = layouts.random_counts(20, 12, seed=1), layouts.random_counts(25, 12, seed=2)
    inputs = f"wt={layouts.loom(tmp_path / 'a', one)}", f"ko={layouts.starsolo(tmp_path / 'b', two)}"
    assert fit(*inputs, "--ambiguous", "spliced", "--var-names", "id") == 0
    adata = anndata.read_h5ad("out/annotated.h5ad")
    assert adata.obs["sample"].value_counts().to_dict() == {"wt": 20, "ko": 25}
    assert list(adata.var_names) == one.ids
    assert adata.layers["spliced"].sum() == sum(
        (counts.spliced + counts.ambiguous).sum() for counts in (one, two)
    )
    assert "Cells, by sample" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_attaching_keeps_annotations_and_leaves_out_cells_without_counts(tmp_path, capsys):
    counts = layouts.random_counts(30, 12)
    cells = layouts.as_anndata(counts, names=())[::-1].copy()
    cells.obs_names = [f"{barcode}-1" for barcode in [*cells.obs_names[:-1], "A" * 16]]
    cells.obs["type"] = list("xy") * 15
    cells.write_h5ad("cells.h5ad")
    assert fit(layouts.loom(tmp_path, counts), "--attach-to", "cells.h5ad", "--groupby", "type") == 0
    assert "Matched 29 of 30 cells" in capsys.readouterr().out
    adata = anndata.read_h5ad("out/annotated.h5ad")
    np.testing.assert_array_equal(adata.layers["unspliced"].toarray(), counts.unspliced[:0:-1])


def test_cell_rangers_hashtags_stay_out_and_samples_get_their_metadata(tmp_path):
    for seed, name in enumerate(("01", "02")):
        layouts.cellranger_h5(tmp_path / f"{name}.h5", layouts.random_counts(20, 12, seed), ["Hashtag1"])
    (tmp_path / "samples.csv").write_text("drug;dose;name\nIFN;2.5;02\nNone;0;01\nIFN;1;03\n")
    assert fit("01.h5", "02.h5", "--metadata", "samples.csv", "--var-names", "id") == 0
    adata = anndata.read_h5ad("out/annotated.h5ad")
    assert (adata.n_vars, adata.obsm["protein"].shape) == (12, (40, 1))
    assert adata.obs.iloc[[0, -1]][["drug", "dose"]].to_numpy().tolist() == [["None", 0], ["IFN", 2.5]]
    assert "symbol" in pd.read_csv("out/genes_beta.csv")


def test_a_sample_without_counts_within_one_file_is_refused(capsys):
    good, blank = (layouts.as_anndata(layouts.random_counts(20, seed=seed)) for seed in (1, 2))
    del blank.layers["unspliced"]
    anndata.concat({"good": good, "blank": blank}, join="outer", label="sample").write_h5ad("both.h5ad")
    assert fit("both.h5ad") == 1
    assert "'blank'" in capsys.readouterr().err


def test_scoring_gives_what_the_model_gives_wherever_the_counts_lie(tmp_path):
    assert fit("data.h5ad", "--layer", "spliced") == 0
    new = simulated()[:30]
    pd.DataFrame(new.layers["spliced"].toarray(), new.obs_names, new.var_names).iloc[:, ::-1].to_csv(
        "new.csv"
    )
    assert main(["score", "out", "new.csv", "--out", "scored"]) == 0
    expected = dt.BALSAM.load("out/model").get_latent_representation(new.copy())
    np.testing.assert_allclose(
        anndata.read_h5ad("scored/annotated.h5ad").obsm["X_topics"], expected, atol=1e-4
    )
    assert set(contents(tmp_path / "scored")) == RESULTS | {"genes_beta.csv"}
    assert main(["score", "out/model", "new.csv", "--out", "out", "--overwrite"]) == 1


def test_a_model_of_ids_scores_and_reports_symbols(tmp_path):
    counts = layouts.random_counts(30, 12)
    assert fit(layouts.cellranger_h5(tmp_path / "a.h5", counts), "--var-names", "id") == 0
    pd.DataFrame(counts.spliced, counts.barcodes, counts.symbols).to_csv("new.csv")
    assert main(["score", "out", "new.csv", "--out", "scored", "--fdr", "1"]) == 0
    table = pd.read_csv("scored/genes_beta.csv")
    assert dict(zip(table["gene"], table["symbol"], strict=True)) == dict(
        zip(counts.ids, counts.symbols, strict=True)
    )


def test_scoring_a_new_batch_keeps_the_topics():
    assert fit("data.h5ad", "--batch-key", "batch") == 0
    new = simulated()
    del new.obs["batch"]
    new.write_h5ad("new.h5ad")
    assert main(["score", "out/model", "new.h5ad", "--out", "scored"]) == 0
    before, after = (anndata.read_h5ad(f"{name}/annotated.h5ad") for name in ("out", "scored"))
    pd.testing.assert_frame_equal(after.varm["loadings_rho"], before.varm["loadings_rho"])
    models = (dt.DeltaTopic.load(f"{name}/model") for name in ("out", "scored"))
    assert [model.module.n_batches for model in models] == [2, 3]


def test_a_condition_is_tested_with_samples_as_replicates(tmp_path):
    adata = simulated()
    adata.obs["mouse"] = pd.Categorical(np.arange(adata.n_obs) % 6).astype(str)
    adata.obs["age"] = np.linspace(0, 1, adata.n_obs)
    adata.write_h5ad("study.h5ad")
    (tmp_path / "mice.csv").write_text("mouse,diet\n0,fat\n1,fat\n2,fat\n3,lean\n4,lean\n5,lean\n")
    design = "--sample-key mouse --condition-key diet --reference lean"
    design += " --batch-key mouse --continuous-covariate-keys age"
    assert fit("study.h5ad", "--metadata", "mice.csv", *design.split()) == 0
    annotated = anndata.read_h5ad("out/annotated.h5ad")
    expected = dt.tl.differential_usage(annotated, "diet", sample_key="mouse", reference="lean")
    np.testing.assert_allclose(pd.read_csv("out/conditions.csv")["effect"], expected["effect"], rtol=1e-4)
    setup = dt.DeltaTopic.load_registry("out/model")["setup_args"]
    assert (setup["condition_key"], list(setup["continuous_covariate_keys"])) == ("diet", ["age"])


def test_the_number_of_topics_may_be_left_to_the_data(capsys):
    assert main(["fit", "data.h5ad", "--out", "out"]) == 0
    n_topics = anndata.read_h5ad("out/annotated.h5ad").obsm["X_topics"].shape[1]
    assert f"found in the data: {n_topics}." in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("arguments", [(), ("--backed", "--layer", "spliced")])
def test_modalities_are_fitted_together_but_not_hashtags(arguments):
    rna = simulated()
    others = {name: anndata.AnnData(rna.layers["unspliced"][:, :6], rna.obs[[]]) for name in ("hto", "prot")}
    for name, part in others.items():
        part.var_names = name + part.var_names
    mudata.MuData({**others, "rna": rna}).write("cite.h5mu")
    assert fit("cite.h5mu", "--fdr", "1", *arguments) == 0
    assert set(pd.read_csv("out/features.csv")["modality"]) == {"prot"}
    assert main(["score", "out", "cite.h5mu", "--out", "scored"]) == 0
    fitted, scored = (mudata.read_h5mu(f"{name}/annotated.h5mu") for name in ("out", "scored"))
    np.testing.assert_allclose(scored.obsm["X_topics"], fitted.obsm["X_topics"], atol=1e-4)


def test_streaming_writes_annotations_alone():
    assert fit("data.h5ad", "--backed") == 0
    adata = anndata.read_h5ad("out/annotated.h5ad")
    assert adata.X is None
    expected = dt.DeltaTopic.load("out/model").get_latent_representation(simulated())
    np.testing.assert_allclose(adata.obsm["X_topics"], expected, atol=1e-5)


def test_earlier_results_go_only_when_asked_and_when_the_new_are_whole(tmp_path, capsys, monkeypatch):
    assert fit("data.h5ad") == 0
    (tmp_path / "out/genes_mine.csv").write_text("mine")
    before = contents(tmp_path / "out")
    assert fit("data.h5ad") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert fit("out/annotated.h5ad", "--overwrite") == 1
    assert contents(tmp_path / "out") == before

    def full_disk(*_):
        raise OSError("No space left on device")

    def ctrl_c(*_):
        raise KeyboardInterrupt

    for target, failure, status in (
        ((report, "write_csv"), full_disk, 1),
        ((TopicTrainingPlan, "on_train_epoch_end"), ctrl_c, 130),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*target, failure)
            assert fit("data.h5ad", "--overwrite", "--seed", "1") == status
        assert before.items() <= contents(tmp_path / "out").items()
        assert dt.DeltaTopic.load(re.search(r"kept in (\S+)\.", capsys.readouterr().err)[1]).is_trained

    assert fit("data.h5ad", "--overwrite", "--layer", "spliced") == 0
    after = {name for name in contents(tmp_path / "out") if not name.startswith("unfinished")}
    assert after == RESULTS | {"genes_beta.csv", "genes_mine.csv"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.loom"], "absent.loom does not exist"),
        (["notes.txt"], "not a table of counts"),
        (["data.h5ad", "--model", "balsam"], "normalised"),
        (["data.h5ad", "--spliced-layer", "other"], "'other' is missing"),
        (["data.h5ad", "--model", "deltatopic", "--layer", "spliced"], "other models take --layer"),
        (["data.h5ad", "--n-topics", "300"], "is 300"),
        (["data.h5ad", "--groupby", "other"], "error: `obs` has no column 'other'"),
        (["data.h5ad", "--batch-key", "other"], "no column 'other'"),
        (["data.h5ad", "--gene-sets", "notes.txt"], "No gene of the sets"),
        (["data.h5ad", "--condition-key", "batch"], "--sample-key"),
        (["data.h5ad", "--gene-symbols", "other"], "`var` has no column 'other'"),
        (["data.h5ad", "--ambiguous", "spliced"], "--ambiguous auto"),
        (["data.h5ad", "--attach-to", "data.h5ad"], "Pass --replace-layers"),
        (["data.h5ad", "data.h5ad", "--backed"], "Only one h5ad"),
        (["a=data.h5ad", "a=data.h5ad"], "its own name"),
        (["data.h5ad", "--out", "notes.txt"], "must be a folder"),
        (["data.h5ad", "--out", "notes.txt/below"], "notes.txt"),
    ],
)
def test_mistakes_are_told_before_training(arguments, message, tmp_path, capsys, monkeypatch):
    (tmp_path / "notes.txt").write_text("set\t\tCD4\tCD8A")
    monkeypatch.setattr(TopicTrainingPlan, "__init__", lambda *_, **__: pytest.fail("Training began."))
    assert fit(*arguments) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("option", ["--fdr=5", "--fdr=nan", "--n-topics=0", "--seed=-1", "--max-epochs=1.5"])
def test_impossible_numbers(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        fit("data.h5ad", option)
    assert "must be a" in capsys.readouterr().err
