import pytest

from perf.errors import InputError
from tests.helpers import invoke

RUNS = """Name,State,MODEL_SIZE,world_size,seq_length,micro_batch_size,global_batch_size,\
throughput/tflops,machine,env.MPSIZE,rank
calm-1,finished,GPT25B,32,1024,1,8,101.25,Polaris,4,0
=wild-2,crashed,GPT25B,32,2048,1,8,,Polaris,4,0
"""
ON_A100 = ["--set", "gpu=a100 40gb", "--set", "precision=FP16"]
FACTS = (
    "model",
    "gpu",
    "precision",
    "num_gpus",
    "seq_len",
    "batch",
    "global_batch",
    "reported_tflops_per_gpu",
    "status",
)
EXPECTED = [
    ("GPT25B", "A100 40GB", "fp16", 32, 1024, 1, 8, 101.25, "ok"),
    ("GPT25B", "A100 40GB", "fp16", 32, 2048, 1, 8, None, "error"),
]


def facts(rows):
    return [tuple(row[name] for name in FACTS) for row in rows]


def test_the_usual_names_map_and_the_others_are_tags(bring):
    rows = bring(RUNS, flags=ON_A100)
    assert facts(rows) == EXPECTED and rows[0]["rank"] is None
    assert rows[1]["tags"] == {
        "name": "=wild-2",
        "machine": "Polaris",
        "env.MPSIZE": "4",
        "rank": "0",
        "file": "file 0",
    }
    assert rows[0]["mfu"] is None and "flops_convention" in rows[0]["why_blank"]


def test_a_stated_convention_lets_a_reported_figure_be_recomputed(bring):
    row, _ = bring(RUNS, flags=[*ON_A100, "--set", "flops_convention=megatron"])
    assert row["tflops_per_gpu"] == pytest.approx(101.25) and row["mfu"] == pytest.approx(101.25 / 312)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(",", ";").replace("101.25", "101,25"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace("101.25", '"101,25"').replace("1024", '"1.024"'),
        lambda text: text.replace("1024", '"1,024"').replace(",32,", ",32.0,"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.upper(),
        lambda text: text.lower().replace(",", " , "),
        lambda text: "Runs of March, exported\n,,,\n\n" + text.replace("\n", "\n,,,,\n\n"),
        lambda text: "sep=;\n" + text.replace(",", ";"),
    ],
)
def test_a_table_as_people_save_it_is_the_same_import(save, bring):
    rows = bring(save(RUNS), flags=ON_A100)
    assert sorted(facts(rows), key=str) == EXPECTED and bring(RUNS, flags=ON_A100) == rows


def test_any_other_table_works_through_map(bring):
    flags = ["--map", "model=Netz", "--map", "gpu=karte", "--map", "time_ms=Dauer", "--set", "team=a=b"]
    (row,) = bring("Netz;Karte;Dauer\nmine;NVIDIA H20;1.234,5\n", flags=flags)
    assert (row["model"], row["gpu"], row["time_ms"], row["tags"]["team"]) == ("mine", "H20", 1234.5, "a=b")


@pytest.mark.parametrize(("mark", "time_ms"), [(",", 1.234), (".", 1234)])
def test_an_ambiguous_number_needs_the_decimal_mark(mark, time_ms, bring):
    text = "model;gpu;time_ms\nmine;H20;1,234\n"
    with pytest.raises(InputError, match=r"line 2, column time_ms: '1,234'.*--decimal"):
        bring(text)
    assert bring(text, flags=["--decimal", mark])[0]["time_ms"] == time_ms


def test_a_charts_lines_become_runs(bring):
    text = "Step,a - b - throughput/tflops,a - b - throughput/tflops__MIN,c - throughput/tflops,c - loss\n"
    text += "1,20,20,,3\n2,100,100,9,2\n3,102,102,50,1\n4,104,104,,1\n"
    rows = bring(text, flags=["--set", "model=mine", *ON_A100])
    assert [(row["tags"]["name"], row["reported_tflops_per_gpu"]) for row in rows] == [
        ("a - b", 102),
        ("c", 50),
    ]


def test_two_runs_of_a_chart_with_the_same_figures_are_two_runs(bring):
    text = "Step,a - tflops,b - tflops\n1,20,20\n2,100,100\n3,100,100\n"
    assert len(bring(text, flags=["--set", "model=mine", *ON_A100])) == 2


def test_rows_with_one_run_id_give_a_speedup(bring):
    bring(
        "run_id,model,gpu,implementation,rank,phase,time_ms\n1,m,H20,peft,8,gradient,30\n1,m,H20,fused,8,gradient,20\n"
    )
    printed = invoke(
        "query", "SELECT speedup FROM speedups WHERE source = 'imported' AND baseline = 'peft'"
    ).stdout
    assert printed.split()[-1] == "1.5"


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("", [], "empty"),
        ("just some words\nand more\n", [], "not a format"),
        (RUNS.encode("utf-16"), [], "CSV UTF-8"),
        ("Step,a - loss,a - loss__MAX\n1,2,2\n", [], "It has loss\\."),
        (
            "Name,a_samples_per_second,b_samples_per_second\nx,1,2\n",
            [],
            "a_samples_per_second, b_samples.*--map",
        ),
        (RUNS, [], "does not give gpu"),
        (RUNS, ["--set", "gpuu=H20"], "Did you mean gpu"),
        (RUNS, ["--set", "gpu"], "column=value"),
        (RUNS, ["--set", "source=measured"], "sets itself"),
        (RUNS, [*ON_A100, "--map", "time_ms=machin"], "It has machine"),
        (RUNS.replace("1024", "long"), ON_A100, "line 2, column seq_length: 'long' is not a number"),
        (RUNS.replace("101.25", "-3"), ON_A100, "not a number from 0"),
        (RUNS.replace("101.25", "101,25"), ON_A100, "line 2 has 12 cells"),
        (RUNS.replace("env.MPSIZE", "num_gpus"), ON_A100, "world_size and num_gpus could each be"),
        (RUNS.splitlines()[0], ON_A100, "without any result"),
        ('{"benchmarks": {}}', [], "looks like the DoRA paper's.*KeyError"),
        ('{"benchmarks": ', [], "broken JSON"),
        (b"PAR1 torn", [], "damaged Parquet"),
    ],
)
def test_what_is_missing_or_ambiguous_is_named(content, flags, cause, bring, data_dir):
    with pytest.raises(InputError, match=cause):
        bring(content, flags=flags)
    assert not data_dir.exists()
