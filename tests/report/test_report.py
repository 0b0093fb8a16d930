import re
from html import unescape

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import deltatopic_scvi as dt
from deltatopic_scvi.report import Report
from tests.ecosystem.models import NAMES, simulated, trained, untrained


def section(page, topic):
    return next(part for part in re.findall("<section.*?</section>", page, re.S) if f"{topic}</h3>" in part)


def rows(part, table):
    """The text of a table's cells."""
    body = "".join(re.findall(f'<table class="{table}">(.*?)</table>', part, re.S))
    lines = [re.findall("<td[^>]*>(.*?)</td>", line) for line in body.split("</tr>")]
    return [[unescape(cell) for cell in line] for line in lines if line]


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
        for gene, effect, qvalue in listed:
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


def test_a_file_is_replaced_only_when_asked(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(ValueError, match="overwrite=True"):
        page_of(trained("BALSAM"), tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
    assert "<h1>BALSAM topics" in page_of(trained("BALSAM"), tmp_path, overwrite=True)
