"""CSV files, as people save them."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import prepared, summary, train_in

from early_late import load_run
from early_late.config.compose import Composer
from early_late.config.overrides import quote_text
from early_late.data import run_data
from early_late.data.datasets import FILES

CLEAN = (FILES / "penguins.csv").read_text()
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
TABLE = ["dataset=table", "dataset.path=data.csv", "dataset.target=species"]


def read(text, *options):
    Path("data.csv").write_bytes(text.encode())
    run_data.forget_data()
    return run_data.data_of(Composer([*TABLE, *map(quote_text, options)]).config())


def test_softmax_regression_on_the_penguins():
    runs = [prepared("experiment=penguins", f"dataset.split_seed={seed}") for seed in range(5)]
    assert "342 complete rows; 2 incomplete" in runs[0].notes[0]
    assert "240 training and 102 test" in str(runs[0].notes)
    accuracies = [summary(*train_in("runs", [run]))["test_accuracy"] for run in runs]
    assert np.mean(accuracies) >= 92


def test_the_default_model_gets_enough_steps_on_a_small_table(run):
    Path("data.csv").write_text(CLEAN)
    run("train", *TABLE, "output_dir=out")
    assert summary("out")["test_accuracy"] >= 90


def test_numbers_are_standardised_on_the_training_rows_and_text_is_one_hot():
    data = read(CLEAN, "dataset.features=[island,body_mass_g]")
    mass = data.train.inputs[:, 0]
    assert data.held_out.mean.tolist() == pytest.approx([mass.mean().item(), 0, 0, 0])
    assert data.held_out.std.tolist() == pytest.approx([mass.std(correction=0).item(), 1, 1, 1])
    assert (data.train.inputs[:, 1:].sum(1) == 1).all()
    assert read(CLEAN, "dataset.features=[year]", "dataset.categorical=[year]").train.shape == (3,)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), []),
        ("\n\n" + CLEAN.replace("2007\n", "2007\n\n,,,,,,,\n"), []),
        (CLEAN.replace(",", " , "), []),
        (CLEAN.replace("\n", ",\n"), []),
        (CLEAN.replace("species", "Species").replace("Adelie", "ADELIE", 5), []),
        (CLEAN.replace("NA", ""), []),
        (f"{CLEAN}Total,,1,1,1,1,,\n", []),
        (pd.read_csv(FILES / "penguins.csv").to_csv(), []),
        (EUROPEAN, ["dataset.separator=';'", "dataset.decimal=','"]),
        (CLEAN.replace(",", "\t"), ["dataset.separator=tab"]),
        (f"Penguins of 2007\n{CLEAN}", ["dataset.skip_rows=1"]),
        (CLEAN.partition("\n")[2], ["dataset.header=false", "dataset.target=0"]),
        (CLEAN.replace("3750", '"3,750"'), ["dataset.thousands=,"]),
        (EUROPEAN.replace("3750", "3.750"), ["dataset.thousands=.", "dataset.separator=;"]),
        (CLEAN.replace("NA", "-"), ["dataset.missing=[-]"]),
        (CLEAN.replace("Adelie", "adelie", 70), ["dataset.match_case=false"]),
    ],
    ids=range(16),
)
def test_other_spellings_give_the_same_data(text, options):
    assert read(text, *options).fingerprint == read(CLEAN).fingerprint


def with_column(name, values):
    return pd.read_csv(FILES / "penguins.csv").assign(**{name: values}).to_csv(index=False)


def with_quotes(opening, closing):
    """Around the island, from one line to another."""
    rows = [line.split(",") for line in CLEAN.splitlines()]
    rows[opening - 1][1] = '"Dream'
    if closing:
        rows[closing - 1][1] = 'Dream"'
    return "\n".join(map(",".join, rows))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (EUROPEAN, [], "dataset.separator"),
        (EUROPEAN, ["dataset.separator=;"], "dataset.decimal"),
        (CLEAN.replace(",", ";"), ["dataset.separator=;", "dataset.decimal=,"], "'39.1'"),
        (CLEAN.replace(",", "\t"), [], "dataset.separator"),
        (f"Penguins of 2007\n{CLEAN}", [], "dataset.skip_rows"),
        (f"Penguins,,,,,,,\n{CLEAN}", [], "dataset.skip_rows"),
        (CLEAN.replace("3750", "heavy", 1), [], "'heavy'"),
        (CLEAN.replace("3750", '"3,750"', 1), [], "'3,750'"),
        (CLEAN.replace("3750", "inf", 1), [], "infinite"),
        (CLEAN.replace("island", "species"), [], "Two columns"),
        (CLEAN, ["dataset.features=[beak]"], "'bill_length_mm'"),
        (CLEAN, ["dataset.features=[species]"], "other than"),
        (CLEAN, ["dataset.target=bill_length_mm"], "continuous"),
        (CLEAN, ["dataset.target=body_mass_g"], "continuous"),
        (CLEAN, ["model=cnn"], "takes images"),
        (with_column("tag", [f"bird{n}" for n in range(344)]), [], "identifier"),
        (with_column("id", range(344)), [], "identifier"),
        (with_column("mass", [f"{n % 9}.5 kg" for n in range(344)]), [], "'0.5 kg'"),
        (with_column("mass", [f"{n % 9}kg" for n in range(344)]), [], "'0kg'"),
        (with_column("mass", ["-"] * 300 + [n % 9 for n in range(44)]), [], "'-'"),
        (with_column("comment", ""), [], "'comment'"),
        ("", [], "data.csv"),
        (CLEAN.replace("3750", '"3,750"'), [], "dataset.thousands"),
        (CLEAN.replace("3750", '"37,50"'), ["dataset.thousands=,"], "'37,50'"),
        (CLEAN.replace("Adelie", "adelie", 70), [], "dataset.match_case"),
        (CLEAN.replace("Gentoo", "NA"), [], "'NA', in 124 rows of 'species'"),
        (CLEAN.partition("\n")[2], [], "dataset.header=false"),
        (CLEAN.partition("\n")[2], ["dataset.target=Adelie"], "dataset.header=false"),
        (with_column("id", np.delete(np.arange(350), [5, 6, 7, 90, 91, 200])), [], "'id' counts"),
        (with_column("id", np.arange(344)[::-1] * 10), [], "'id' counts"),
        (with_column("id", np.arange(344) * 7 % 344), [], "'id' counts"),
        (with_column("id", np.r_[:152, :124, :68]), [], "'id' counts"),
        (with_column("note", ["x"] * 276 + [""] * 68), [], "remove the class 'Chinstrap'"),
        (with_column("note", ["x", "", "", ""] * 86), [], "'note' has gaps in 258 of 344 rows"),
        (CLEAN.replace("Adelie", "Adele", 1), [], "'Adele' has only one row"),
        (CLEAN, ["dataset.target=null"], "name a column"),
        (with_quotes(20, 120), [], "data row 19 "),
        (with_quotes(20, 21), [], "data row 19 "),
        (with_quotes(20, None), [], "stray quote"),
    ],
    ids=range(39),
)
def test_an_ambiguous_file_gets_the_cause_and_the_fix(refused, text, options, message):
    Path("data.csv").write_text(text)
    assert message in refused("train", *TABLE, *options)


def table_of(**columns):
    rng = np.random.default_rng(0)
    filled = {name: np.resize(values, 240) for name, values in columns.items()}
    return pd.DataFrame({"x": rng.normal(size=240)} | filled).to_csv(index=False)


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (["1.1", "1.10", "1.2"], []),
        (["2", "010", "10"], ["dataset.categorical=[species]"]),
        (["A", "a", "B", "b"], ["dataset.match_case=true"]),
        (["AS", "EU", "NA"], ["dataset.missing=[]"]),
        (["90071992547409921", "90071992547409922"], []),
        ([f"kind {number:02}" for number in range(40)], []),
    ],
)
def test_no_class_merges_or_vanishes(classes, options):
    assert read(table_of(species=classes), *options).train.classes == classes


def test_categories_that_differ_in_case_stay_apart_also_in_predictions(run):
    Path("data.csv").write_text(table_of(gene=["AA", "Aa", "aa"], species=["p", "q", "r"]))
    options = ["model=linear", "schedule=none", "epochs=10", "optimizer.lr=0.1", "output_dir=o"]
    run("train", *TABLE, *options)
    rows = pd.DataFrame({"x": 0, "gene": ["aa", "AA", "Aa"]})
    assert load_run("o").predict(rows).argmax(1).tolist() == [2, 0, 1]
    assert load_run("o").predict("data.csv").argmax(1).tolist() == [0, 1, 2] * 80


def test_what_is_left_out_is_said():
    assert "11 incomplete rows left out. Gaps in 'sex': 11." in read(CLEAN).notes[0]


def test_a_large_offset_costs_no_digits():
    seconds = np.random.default_rng(0).integers(60, size=240)
    text = table_of(time=1_700_000_000 + seconds, species=seconds >= 30)
    data = read(text, "dataset.exclude=[x]", "dataset.split=ordered")
    expected = (seconds[:2] - seconds[:168].mean()) / seconds[:168].std()
    assert data.example[0].flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_a_point_that_may_mark_thousands_is_asked_about(refused):
    text = table_of(price=["954", "1.195", "2.000"], species=["a", "b"])
    options = ["dataset.features=[price]", "dataset.split=ordered"]
    Path("data.csv").write_text(text)
    assert "dataset.thousands=. if it is 1195" in refused("train", *TABLE, *options)
    for answer, prices in ((".", [954, 1195, 2000]), ("none", [954, 1.195, 2])):
        inputs = read(text, *options, f"dataset.thousands={answer}").train.inputs
        assert inputs[:3, 0].tolist() == pytest.approx(prices)
    assert read(text).train.shape == (2,)  # x shows that the point marks decimals


def test_a_null_key_has_its_default():
    nulls = [f"dataset.{key}=null" for key in ("separator", "decimal", "header", "encoding")]
    assert read(CLEAN, *nulls).fingerprint == read(CLEAN).fingerprint


def test_numbered_headers_and_line_breaks_in_cells_are_no_faults():
    text = table_of(**{"Q1": [1, 2], "Q1.1": ["a, b\nc", "d"], "species": ["p", "q", "r"]})
    assert read(text).train.shape == (4,)


def test_a_stray_word_among_numbers_costs_its_row_and_not_its_column(refused):
    text = CLEAN.replace("3750", "#DIV/0!", 1)
    Path("data.csv").write_text(text)
    problem, advice = refused("train", *TABLE).splitlines()
    assert "dataset.missing" in advice
    assert "'#DIV/0!' in data row 1" in problem
    emptied = read(CLEAN.replace("3750", "", 1))
    assert read(text, "dataset.missing=[NA,#DIV/0!]").fingerprint == emptied.fingerprint


def test_the_defaults_for_tables_yield_to_every_choice():
    def recipe(*options):
        config = prepared(*TABLE, *options).config
        return config.model["depth"], config.optimizer.weight_decay

    Path("data.csv").write_text(CLEAN)
    assert recipe() == recipe("dataset.evaluate_on=validation") == (2, 3.3)
    assert recipe("model.depth=4", "optimizer.weight_decay=0.1") == (4, 0.1)
    assert recipe("model=linear", "schedule=none") == (0, 0.05)
    assert recipe("optimizer=sgd") == (2, 1e-4)


def test_a_test_file_is_read_by_its_column_names(refused):
    birds = pd.read_csv(FILES / "penguins.csv").dropna()
    birds[1::2].iloc[:, ::-1].rename(columns=str.upper).to_csv("test.csv", index=False)
    data = read(birds[::2].to_csv(index=False), "dataset.test_path=test.csv")
    assert data.held_out.inputs[:, 3].tolist() == birds["body_mass_g"][1::2].tolist()
    assert [data.train.classes[n] for n in data.held_out.targets] == list(birds["species"][1::2])
    birds.drop(columns="species").to_csv("test.csv", index=False)
    run_data.forget_data()
    assert "test.csv: there is no column" in refused("train", *TABLE, "dataset.test_path=test.csv")


def test_a_packed_file_is_read_unless_it_is_cut_off(refused):
    packed = gzip.compress(CLEAN.encode())
    Path("whole.csv.gz").write_bytes(packed)
    Path("cut.csv.gz").write_bytes(packed[:2000])
    assert read("", "dataset.path=whole.csv.gz").fingerprint == read(CLEAN).fingerprint
    assert "cut off" in refused("train", *TABLE, "dataset.path=cut.csv.gz")


def test_a_very_wide_table():
    values = np.random.default_rng(0).integers(9, size=(20, 5000))
    text = pd.DataFrame(values).add_prefix("c").assign(species=[0, 1] * 10).to_csv(index=False)
    assert np.array_equal(read(text, "dataset.split=ordered").train.inputs, values[:14])


def test_the_default_recipe_learns_a_noisy_table_as_a_linear_model_does():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2500, 30))
    table = pd.DataFrame(x).add_prefix("c").assign(species=x[:, 0] + rng.normal(size=2500) > 0)
    table.to_csv("data.csv", index=False)
    options = [*TABLE, "dataset.test_fraction=0.6", "gde.enabled=false", "eval_every=1000"]
    default, linear = (
        summary(*train_in("runs", [prepared(*options, *model)]))["test_accuracy"]
        for model in ([], ["model=linear", "schedule=none"])
    )
    assert default > linear - 2
