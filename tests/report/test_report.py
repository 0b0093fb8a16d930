import re
from html import unescape

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import deltatopic_scvi as dt
from deltatopic_scvi.report import Report, check_options
from deltatopic_scvi.report._figures import convergence
from tests.ecosystem.models import NAMES, simulated, trained, untrained


def section(page, topic):
    return next(part for part in re.findall("<section.*?</section>", page, re.S) if f"{topic}</h3>" in part)


def rows(part, table):
    """The text of a table's cells."""
    body = "".join(re.findall(f'<table class="{table}">(.*?)</table>', part, re.S))
    lines = [re.findall("<td[^>]*>(.*?)</td>", line) for line in body.split("</tr>")]
    return [[unescape(re.sub("</?span[^>]*>", "", cell)) for cell in line] for line in lines if line]


def page_of(model, folder, *arguments, **options):
    return model.write_report(folder / "report.html", *arguments, **options).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", NAMES)
def test_page_is_offline_counts_cells_and_changes_nothing(name, tmp_path):
    model, figures = trained(name), plt.get_fignums()
    before = repr(model.adata)
    page = page_of(model, tmp_path / "new", groupby="label")
    assert (repr(model.adata), plt.get_fignums()) == (before, figures)
    assert {link[:5] for link in re.findall('src="([^"]*)', page)} == {"data:"}
    assert all(f'id="{link[1:]}"' in page for link in re.findall('href="([^"]*)', page))
    assert page.count("<img") == 2
    theta, labels = model.get_latent_representation(), model.adata.obs["label"].to_numpy()
    for number, topic in enumerate(model.topics):
        part = section(page, topic)
        assert f"largest topic in {(theta.argmax(1) == number).sum()} cells" in part
        group, of_topic, of_group = rows(part, "groups")[0]
        assert group == labels[theta[:, number].argmax()]
        inside = theta[labels == group, number]
        assert (of_topic, of_group) == (
            f"{inside.sum() / theta[:, number].sum():.1%}",
            f"{inside.mean():.1%}",
        )


def test_genes_and_enrichment_are_the_models(tmp_path):
    model = trained("DeltaTopic")
    raised = model.get_loadings("rho")["topic_1"].nlargest(15).index
    page = page_of(model, tmp_path, gene_sets={"raised": raised}, fdr=0.2, n_genes=200)
    for component in ("rho", "delta"):
        expected = model.get_gene_table(component, 0.2).query("topic == 'topic_1'").set_index("gene")
        listed = rows(section(page, "topic_1"), component)
        assert sorted(row[0] for row in listed) == sorted(expected.index) != []
        for gene, effect, qvalue, *kind in listed:
            assert kind == ([expected.loc[gene, "kind"]] if component == "delta" else [])
            assert float(effect.split()[0]) == pytest.approx(expected.loc[gene, "effect"], abs=0.006)
            assert float(qvalue.lstrip("<")) == pytest.approx(expected.loc[gene, "qvalue"], abs=0.001)
    name, component, nes, *_ = rows(section(page, "topic_1"), "enrichment")[0]
    assert (name, component, nes[0]) == ("raised", "ρ", "+")


def test_symbols_stand_in_for_ids(tmp_path):
    model, adata = trained("BALSAM"), simulated()
    top = model.get_gene_table().query("topic == 'topic_1'").nlargest(2, "effect")["gene"].tolist()
    adata.var["symbol"] = pd.Categorical(
        adata.var_names.str.replace("gene_", "S").where(adata.var_names != top[1])
    )
    raised = adata.var["symbol"][model.get_loadings()["topic_1"].nlargest(16).index].dropna()
    part = section(
        page_of(model, tmp_path, adata, gene_symbols="symbol", gene_sets={"up": raised}), "topic_1"
    )
    assert [row[0] for row in rows(part, "beta")[:2]] == [top[0].replace("gene_", "S"), top[1]]
    assert rows(part, "enrichment")[0][0] == "up"


def test_noisy_topics_show_their_dispersions(tmp_path):
    model = trained("NoisyTopic")
    gene, _, dispersion = rows(section(page_of(model, tmp_path), "topic_2"), "beta")[0]
    assert gene == model.get_loadings()["topic_2"].idxmax()
    assert float(dispersion) == pytest.approx(model.get_dispersions().loc[gene, "topic_2"], abs=0.006)


def test_names_stay_text(tmp_path):
    odd, adata = '<i id="x">$\\frac$&amp;{{ 1 }}', simulated()
    adata.var_names = odd + adata.var_names
    adata.obs[odd] = adata.obs["label"].cat.rename_categories(lambda label: odd + label)
    model = untrained("NoisyTopic", adata, labels_key=odd)
    model.train(max_epochs=2, enable_progress_bar=False)
    top = model.get_loadings()[f"{odd}a"].nlargest(15).index
    page = page_of(model, tmp_path, groupby=odd, title=odd, gene_sets={odd: top})
    assert "<i " not in page
    for table in ("beta", "groups", "enrichment"):
        assert {row[0][: len(odd)] for row in rows(page, table)} == {odd}


def test_warnings():
    model = trained("BALSAM")
    adata = model.adata.copy()
    model.annotate(adata)
    first_batch = (adata.obs["batch"] == "batch_0").to_numpy()
    adata.obsm["X_topics"] = np.where(first_batch[:, None], [0.9, 0.09, 0.01], [0.19, 0.8, 0.01])
    adata.varm["loadings_beta"]["topic_1"] = adata.varm["loadings_beta"]["topic_0"]
    page = Report(model, adata).html()
    assert "batch explains 100%" in section(page, "topic_0")
    assert page.count("nearly those of") == 1
    assert "Hardly any cell" in section(page, "topic_2")


def test_other_cells_with_extra_genes_on_a_model_without_data(tmp_path):
    trained("DeltaTopic").save(tmp_path)
    model, adata = dt.DeltaTopic.load(tmp_path), simulated()[:70, [0, *range(59, -1, -1)]].copy()
    adata.var_names = pd.Index(["extra", *adata.var_names[1:]])
    assert "on 70 cells" in page_of(model, tmp_path, adata, gene_sets={"some": adata.var_names[:20]})


@pytest.fixture
def study():
    """A BALSAM's cells with made-up proportions: `topic_1` is highest in a rare group, and `topic_2` is empty."""
    model = trained("BALSAM")
    adata = model.adata.copy()
    model.annotate(adata)
    cell = np.arange(adata.n_obs)
    adata.obs = adata.obs.assign(kind=np.where(cell < 12, "rare", "common"), donor=(cell % 4).astype(str))
    adata.obs["treated"] = cell % 8 > 3
    share = (
        np.where(cell < 12, 0.8, 0.1 + 0.2 * adata.obs["treated"])
        + np.random.default_rng(0).random(len(cell)) / 20
    )
    adata.obsm["X_topics"] = np.column_stack([1 - share, share, 0 * share])
    adata.varm["loadings_beta"]["topic_2"] = 0.0
    return model, adata


def test_page_opens_with_names_and_top_groups_and_skips_what_is_empty(study):
    model, adata = study
    adata.obs.loc[adata.obs_names[-5:], "topic"] = np.nan
    adata.obsm["X_umap"] = np.random.default_rng(0).random((adata.n_obs, 2))
    markers = {"mine": model.get_loadings()["topic_1"].nlargest(8).index}
    page = Report(model, adata, groupby="kind", gene_sets=markers).html()
    assert re.findall("<h2[^>]*>(.*?)</h2>", page)[0] == "What was found"
    _, name, kind, _, _, groups, _ = rows(page, "overview")[1]
    assert (name, kind, groups[:7]) == ("mine", "cell type", "rare (8")
    assert "topic_2" not in page
    assert "2 topics in use and 1 empty. 5 cells have no counts" in page
    assert page.count("<img") == 3


def test_conditions_are_tested_and_a_bad_design_is_refused_beforehand(study):
    model, adata = study
    report = Report(model, adata, groupby="kind", condition_key="treated", sample_key="donor")
    expected = dt.tl.differential_usage(adata, "treated", sample_key="donor", groupby="kind")
    pd.testing.assert_frame_equal(report.usage, expected)
    group, contrast, effect, *_ = rows(section(report.html(), "topic_1"), "changes")[0]
    assert (group, contrast, effect[0]) == ("common", "True vs False", "+")
    by_sample = Report(model, adata, groupby="donor", condition_key="treated", sample_key="donor")
    assert set(by_sample.usage["group"]) == {"all"}
    for sample_key, message in ((None, "needs a `sample_key`"), ("treated", "no replicates")):
        with pytest.raises(ValueError, match=message):
            check_options(adata, None, None, condition_key="treated", sample_key=sample_key)


@pytest.mark.parametrize(("last", "unfinished"), [(999, False), (950, True)])
def test_a_loss_that_still_falls_is_said_to(last, unfinished):
    found = convergence({"elbo_train": pd.DataFrame({"elbo_train": [*np.linspace(1500, 1000, 9), last]})})
    assert (found["fall"], found["unfinished"]) == (pytest.approx(1000 / last - 1), unfinished)


def test_a_file_is_replaced_only_when_asked(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(ValueError, match="overwrite=True"):
        page_of(trained("BALSAM"), tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
    assert "<h1>BALSAM topics" in page_of(trained("BALSAM"), tmp_path, overwrite=True)
